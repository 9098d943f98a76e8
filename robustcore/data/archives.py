"""Extract archives and parquet files into directories."""

import json
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from robustcore.errors import UserError

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".parquet")


def extract_archives(paths: list[Path], temporary_directory: Path) -> list[Path]:
    """Return `paths` with each archive replaced by its extracted copy in `temporary_directory`.

    A directory that holds archives and no subdirectory, such as a download, is replaced by its archives.
    """
    results = []
    for path in paths:
        entries = (
            [item for item in sorted(path.iterdir()) if not item.name.startswith(".")] if path.is_dir() else [path]
        )
        archives = [item for item in entries if item.is_file() and item.name.lower().endswith(_ARCHIVE_SUFFIXES)]
        if not archives or any(item.is_dir() for item in entries):
            results.append(path)
            continue
        for archive in archives:
            results.append(temporary_directory / str(len(results)))
            _extract_archive(archive, results[-1])
    return results


def _extract_archive(archive: Path, directory: Path) -> None:
    directory.mkdir()
    try:
        if archive.suffix.lower() == ".parquet":
            _extract_parquet(archive, directory)
        elif archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                _validate_entry_names(zip_file.namelist(), archive)
                zip_file.extractall(directory)
        else:
            with tarfile.open(archive) as tar_file:
                _validate_entry_names(tar_file.getnames(), archive)
                for member in tar_file:
                    _extract_member(tar_file, member, directory / member.name)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ValueError, KeyError) as error:
        raise UserError(
            f"{archive} is truncated, or its format does not match its suffix. Get another copy."
        ) from error


def _extract_member(tar_file: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    """Write regular files only. A link becomes a copy of its target within the archive."""
    try:
        content = tar_file.extractfile(member)
    except (KeyError, RecursionError) as error:
        raise UserError(
            f"{tar_file.name!s} is refused: its link '{member.name}' points outside it. Get another copy."
        ) from error
    if content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("wb") as file:
            shutil.copyfileobj(content, file)


def _validate_entry_names(names: Iterable[str], archive: Path) -> None:
    for name in names:
        entry = PureWindowsPath(name)  # Splits at slashes and at backslashes.
        if entry.anchor or ".." in entry.parts:
            raise UserError(f"{archive} is refused: its entry '{name}' points outside its directory. Get another copy.")


def _extract_parquet(archive: Path, directory: Path) -> None:
    """Write a Hugging Face table of image, domain and label as DOMAIN/CLASS/image files."""
    from pyarrow import parquet

    table = parquet.ParquetFile(archive)
    classes = json.loads((table.schema_arrow.metadata or {})[b"huggingface"])["info"]["features"]["label"]["names"]
    rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
    for index, row in enumerate(rows):
        name = f"{row['domain']}/{classes[row['label']]}/{index}.jpg"  # Pillow detects the format from the content.
        _validate_entry_names([name], archive)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(row["image"]["bytes"])
