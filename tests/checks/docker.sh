#!/usr/bin/env bash
# Builds docker/Dockerfile with buildah and uses the image as an arbitrary --user, with no network.
# Needs root, buildah and debootstrap, and 30 GB of disk. BUILD_OPTIONS is added to `buildah build`.
set -euo pipefail
cd "$(dirname "$0")/../.."
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --storage-driver vfs --root "$temporary_directory/images" --runroot "$temporary_directory/run" "$@"; }

base=${BASE:-$temporary_directory/base}
[ -d "$base" ] || debootstrap --variant=minbase bookworm "$base" > "$temporary_directory/debootstrap.log"
empty=$(buildah from scratch)
buildah add --quiet "$empty" "$base" /
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$empty"
buildah commit --quiet --rm "$empty" localhost/base
# shellcheck disable=SC2086
buildah build --pull-never --from localhost/base --build-arg REPRODUCE_COMMIT=check ${BUILD_OPTIONS:-} \
    --file docker/Dockerfile --tag localhost/robust-uda .

container=$(buildah from --pull-never localhost/robust-uda)
buildah inspect --format '{{.OCIv1.Config.Entrypoint}} {{.OCIv1.Config.User}}' "$container" | grep -Fx '[reproduce] 1000'
install -d -o 4321 -g 4321 "$temporary_directory/work"
run_in_image() {
    unshare --net buildah --storage-driver vfs --root "$temporary_directory/images" --runroot "$temporary_directory/run" \
        run --user 4321:4321 --volume "$temporary_directory/work:/app/work" "$container" -- "$@"
}

run_in_image reproduce table 6 --profile demo
run_in_image dvc repro table@ucat-6 | tee "$temporary_directory/repro.log"
run_in_image dvc metrics show metrics/ucat-6.json
run_in_image tensorboard --inspect --logdir work/store | grep loss/total
grep -q '"trained": 0' "$temporary_directory/work/tables/demo/ucat-6.json"
grep -q '"commit": "check"' "$temporary_directory"/work/store/*/record.json
[ -z "$(find "$temporary_directory/work" ! -uid 4321)" ]
echo "The image builds and runs, DVC shares its work, and every file belongs to the host's user."
