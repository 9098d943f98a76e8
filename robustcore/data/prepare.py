"""Prepare raw data into the pixel cache, and keep the cache consistent with the raw data and the decoders."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock

from robustcore.data import archives, cache, catalog, decoding, digits, embedded, image_files, photos
from robustcore.data.catalog import Domain
from robustcore.data.download import download_dataset
from robustcore.data.paths import DataPaths
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError
from robustcore.runtime.files import PARTIAL_SUFFIX, write_text
from robustcore.runtime.terminal import log_message

SizedDomain = tuple[Domain, int]  # A domain, and the input size of the model that reads it.


def ensure_prepared(required: Iterable[SizedDomain], data_paths: DataPaths) -> None:
    """Prepare missing and outdated domains from local raw data, or missing ones from a download."""
    groups: dict[str, dict[Path, SizedDomain]] = defaultdict(dict)
    for domain, size in required:
        if domain.dataset in catalog.DATASETS:  # A user's own domains have no raw data here.
            groups[_get_raw_name(domain)][data_paths.get_prepared_directory(domain, size)] = (domain, size)
    for name, group in groups.items():
        with _make_lock(name, data_paths):
            _update_dataset(name, list(group.values()), data_paths)


def verify_prepared(required: Iterable[SizedDomain], data_paths: DataPaths) -> None:
    """Raise UserError if the local raw data differs from a prepared domain. Downloads nothing."""
    ensure_prepared([item for item in required if data_paths.is_prepared(*item)], data_paths)


def import_copy(
    dataset: str, paths: list[Path], select: Callable[[list[Domain]], list[SizedDomain]], data_paths: DataPaths
) -> list[SizedDomain]:
    """Prepare a user's copy of `dataset`. `select` maps the domains that it holds to the variants and sizes to make."""
    with _extract(paths, data_paths) as raw:
        is_ganin = dataset == "mnist-m" and digits.has_ganin_files(raw)
        domains = catalog.get_domains(dataset, "ganin" if is_ganin else "generated")
        if domains[0].is_photos and (present := photos.find_domain_files(raw, dataset)):
            domains = [domain for domain in domains if domain.name in present]
        required = select(domains)
        with _make_lock(name := _get_raw_name(domains[0]), data_paths):
            _write_domains(required, raw, paths, data_paths)
    data_paths.record_origin(name, paths)
    return required


def compute_content_digests(name: str, raw: list[Path]) -> dict[str, str]:
    """Return a digest of each domain's files and classes, independent of file names, for mirrors.yaml."""
    is_labelled = name != "bsds500"
    domains = photos.find_domain_files(raw, name) if is_labelled else {name: [*map(str, digits.find_backgrounds(raw))]}
    digests = {}
    for domain, files in domains.items():
        classes = [catalog.normalize_name(Path(file).parent.name) if is_labelled else "" for file in files]
        entries = sorted(zip(decoding.compute_file_digests(files).tolist(), classes, strict=True))
        digests[domain] = hashlib.sha256(repr(entries).encode()).hexdigest()[:16]
    return digests


def _get_raw_name(domain: Domain) -> str:
    return "bsds500" if domain.variant.startswith("generated") else domain.dataset


def _make_lock(name: str, data_paths: DataPaths) -> FileLock:
    return FileLock(data_paths.workdir / "locks" / f"data-{name}.lock")


def _update_dataset(name: str, required: list[SizedDomain], data_paths: DataPaths) -> None:
    def prepare_download(directory: Path, expected_digests: dict[str, str]) -> None:
        with _extract([directory], data_paths) as raw:
            if expected_digests and not expected_digests.items() <= compute_content_digests(name, raw).items():
                raise UserError(f"The images differ from the known content of {name}.")
            _write_domains(missing, raw, [directory], data_paths)

    missing = [item for item in required if not data_paths.is_prepared(*item)]
    paths = [] if name == "embedded" else data_paths.find_raw_data(name)
    if paths or name == "embedded":
        signature = _compute_signature(paths)
        if pending := [item for item in required if not _is_verified(item, signature, data_paths)]:
            with _extract(paths, data_paths) as raw:
                _write_domains(pending, raw, paths, data_paths)
        return
    if missing:
        download_dataset(name, data_paths.get_download_directory(name), prepare_download)
        _update_dataset(name, [item for item in required if item not in missing], data_paths)
        return
    for directory in (data_paths.get_prepared_directory(*item) for item in required):
        if not cache.is_current(directory):
            log_message(f"Using {directory}, which other code prepared. Give --data to prepare it again.")


def _compute_signature(paths: list[Path]) -> str:
    """Hash the files' names, sizes and modification times, to detect a change without reading them."""
    signature = hashlib.sha256()
    for path in paths:
        for file in image_files.walk_files(path.absolute()):
            status = os.stat(file)  # noqa: PTH116
            signature.update(ascii((file, status.st_size, status.st_mtime_ns)).encode())
    return signature.hexdigest() if paths else ""


def _is_verified(item: SizedDomain, signature: str, data_paths: DataPaths) -> bool:
    path = data_paths.get_signature_path(*item)
    return cache.is_current(data_paths.get_prepared_directory(*item)) and signature == (
        path.read_text() if path.exists() else ""
    )


@contextmanager
def _extract(paths: list[Path], data_paths: DataPaths) -> Iterator[list[Path]]:
    data_paths.workdir.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL_SUFFIX, "unpacked-", data_paths.workdir) as temporary_directory:
        yield archives.extract_archives(paths, Path(temporary_directory))


def _write_domains(required: list[SizedDomain], raw: list[Path], origin: list[Path], data_paths: DataPaths) -> None:
    """Prepare or verify each domain from `raw`, which is `origin` with its archives extracted."""
    first, location, signature = required[0][0], ", ".join(map(str, origin)), _compute_signature(origin)
    files = photos.find_domain_files(raw, first.dataset) if first.is_photos else {}
    for domain, size in required:
        directory, side = data_paths.get_prepared_directory(domain, size), domain.stored_side(size)
        is_prepared, is_current = data_paths.is_prepared(domain, size), cache.is_current(directory)
        action = "Verifying" if is_current else "Preparing"
        log_message(f"{action} {domain.dataset}/{directory.name}" + (f" from {location}" if location else ""))
        if not domain.is_photos:
            decoded = digits.assemble_domain(_read_digit_splits(domain, side, raw, data_paths), domain, side)
        elif domain.name in files:
            decoded = photos.read_domain(files[domain.name], domain, Preprocessing.from_domain(domain, size))
        elif is_prepared:  # This domain came from another copy.
            continue
        else:
            raise UserError(
                f"No images of {domain.dataset}'s domain '{domain.name}' are in {location}. "
                f"Expected {domain.name}/CLASS/IMAGE; give a copy with `reproduce data {domain.dataset} --from PATH`."
            )
        # The digests of photos are of their files; those of digits are of pixels, which other code may change.
        if is_current or (is_prepared and domain.is_photos):
            _check_unchanged(directory, decoded, location)
        if not is_current:
            cache.write_domain(directory, decoded)
        if signature:
            write_text(data_paths.get_signature_path(domain, size), signature)


def _check_unchanged(directory: Path, decoded: cache.DecodedDomain, location: str) -> None:
    """A job's key names a data set but not its content, so the content must not change within a work directory."""
    prepared = cache.read_domain(directory)
    if not (np.array_equal(prepared.digests, decoded.digests) and np.array_equal(prepared.labels, decoded.labels)):
        raise UserError(
            f"{location} differs from the copy prepared in {directory}, which stored jobs may have used. "
            "Use another --workdir for it."
        )


def _read_digit_splits(domain: Domain, side: int, raw: list[Path], data_paths: DataPaths) -> list[digits.Split]:
    if domain.dataset == "embedded":
        return embedded.read_splits(domain, side)
    if domain.dataset != "mnist-m":
        return digits.read_mnist(raw) if domain.dataset == "mnist" else digits.read_usps(raw)
    if domain.variant.startswith("ganin"):
        return digits.read_ganin(raw)
    backgrounds = digits.read_backgrounds(raw)
    ensure_prepared([(catalog.MNIST, 28)], data_paths)
    mnist = cache.read_domain(data_paths.get_prepared_directory(catalog.MNIST, 28))
    parts = np.split(np.arange(len(mnist.labels)), [catalog.MNIST.train])
    return digits.blend_digits([(mnist.pixels[rows], mnist.labels[rows]) for rows in parts], backgrounds)
