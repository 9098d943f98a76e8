#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and fills a demo table with each, away from the checkout.
# The dependencies are those of .venv. The arguments are added to `reproduce table 1 --profile demo`.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
get_site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

git clone --quiet . "$temporary_directory/clone"
.venv/bin/pip wheel --quiet --no-deps --wheel-dir "$temporary_directory" "$temporary_directory/clone"
rm -rf "$temporary_directory/clone"
for origin in "$temporary_directory"/robust_uda-*.whl "git+file://$root"; do
    install_directory=$(mktemp -d -p "$temporary_directory")
    .venv/bin/python -m venv "$install_directory/venv"
    "$install_directory/venv/bin/pip" install --quiet --no-deps "$origin"
    # A directory named in a .pth file has its own .pth files ignored, so the checkout is not importable.
    get_site_packages .venv > "$(get_site_packages "$install_directory/venv")/dependencies.pth"
    (
        cd "$install_directory"
        venv/bin/python -c 'import reproduce, sys; assert reproduce.__file__.startswith(sys.prefix)'
        venv/bin/reproduce table 1 --profile demo "$@" > table.txt
        grep -q '"finished": true' work/tables/demo/ucat-1*.json
    )
    echo "Installed from $origin, the table is finished."
done
