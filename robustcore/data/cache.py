"""Prepared data: images decoded and resized once, and read back through a memory map."""

import hashlib
import json
import math
import mmap
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from robustcore.data.preprocessing import PixelArray
from robustcore.errors import UserError
from robustcore.runtime import code_hash
from robustcore.runtime.files import atomic_write, write_json

FORMAT_VERSION = 2
# These modules and their imports determine the prepared pixels.
DECODER_MODULES = ("robustcore.data.prepare",)
_RESIDENT_BYTES = 256 << 20  # Maximum resident size of one pixel file.
_MAPPED_PER_ROW = 2 << 20  # Reading a row can map the whole huge page around it.


class PixelFile:
    """Rows of a file of [N, side, side, channels] bytes, in memory that does not grow with N."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.shape = shape
        if path.stat().st_size != math.prod(shape):
            raise _make_damage_error(path)
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._array = np.frombuffer(self._map, np.uint8).reshape(shape)

    def __getitem__(self, rows: NDArray[np.int64]) -> PixelArray:
        if len(self._map) <= _RESIDENT_BYTES:
            return self._array[rows]
        parts = []
        for part in np.array_split(rows, math.ceil(len(rows) * _MAPPED_PER_ROW / _RESIDENT_BYTES)):
            parts.append(self._array[part])
            self._map.madvise(mmap.MADV_DONTNEED)
        return np.concatenate(parts)


@dataclass(frozen=True)
class PreparedDomain:
    pixels: PixelFile
    labels: NDArray[np.int64]
    digests: NDArray[np.uint64]  # Of each image's original bytes. They determine the splits.
    names: Path  # A JSON list of the image files, if the data set has any.


@dataclass(frozen=True)
class DecodedDomain:
    """A domain to be written to the cache. `pixels` may be a lazy iterator of chunks."""

    pixels: Iterable[PixelArray]
    shape: tuple[int, ...]
    labels: NDArray[np.int64]
    digests: NDArray[np.uint64]
    names: list[str]


def write_domain(directory: Path, decoded: DecodedDomain) -> None:
    """Write the manifest last, because it marks the directory as prepared."""
    directory.mkdir(parents=True, exist_ok=True)
    required_bytes, free = math.prod(decoded.shape), shutil.disk_usage(directory).free
    if required_bytes > free:
        raise UserError(
            f"Preparing {directory.name} takes {required_bytes / 1e9:.1f} GB, and {directory} has "
            f"{free / 1e9:.1f} GB free. Free disk space, or choose another --workdir."
        )
    with atomic_write(directory / "pixels.u8") as temporary_path, temporary_path.open("wb") as file:
        for pixels in decoded.pixels:
            file.write(pixels.tobytes())
    with atomic_write(directory / "index.npz") as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, labels=decoded.labels, digests=decoded.digests)
    write_json(directory / "names.json", decoded.names)
    manifest = {"format_version": FORMAT_VERSION, "shape": decoded.shape, "decoder": _hash_decoders()}
    write_json(directory / "manifest.json", manifest)


def read_domain(directory: Path) -> PreparedDomain:
    pixels = PixelFile(directory / "pixels.u8", tuple(_read_manifest(directory)["shape"]))
    try:
        with np.load(directory / "index.npz") as index:
            return PreparedDomain(pixels, index["labels"], index["digests"], directory / "names.json")
    except (OSError, EOFError, ValueError, BadZipFile) as error:
        raise _make_damage_error(directory / "index.npz") from error


def is_current(directory: Path) -> bool:
    """Return whether `directory` was prepared by the present decoding code. Format 1 does not record its code."""
    return (directory / "manifest.json").exists() and _read_manifest(directory).get("decoder") == _hash_decoders()


def _hash_decoders() -> str:
    return hashlib.sha256(json.dumps(code_hash.hash_modules(*DECODER_MODULES)).encode()).hexdigest()[:16]


def _read_manifest(directory: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((directory / "manifest.json").read_text())
    except ValueError as error:
        raise _make_damage_error(directory / "manifest.json") from error
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{directory} was prepared by a newer robust-uda. Upgrade to read it.")
    return manifest


def _make_damage_error(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Delete {path.parent}, and it will be prepared again.")
