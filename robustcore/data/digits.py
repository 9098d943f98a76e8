"""Readers of MNIST, USPS and both forms of MNIST-M. Each returns the training split, then the test split."""

import bz2
import gzip
import io
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from robustcore.data import decoding, image_files, list_files
from robustcore.data.cache import DecodedDomain
from robustcore.data.catalog import DIGITS, Domain, normalize_name
from robustcore.data.preprocessing import PixelArray, Preprocessing, Resample
from robustcore.errors import UserError, format_count

Split = tuple[PixelArray, NDArray[np.int64]]  # [N, H, W, channels] pixels and [N] labels

BSDS_PHOTO_COUNT = 200
_USPS_LEVELS = 2000  # USPS's gray levels are thousandths of [-1, 1]
_GANIN_SIDE = 32
_PARSE_ERRORS = (OSError, EOFError, ValueError, KeyError, IndexError, zlib.error)


def read_mnist(paths: list[Path]) -> list[Split]:
    def read_idx(name: str, header: int, shape: tuple[int, ...]) -> PixelArray:
        path = _require_file(paths, name, name.replace("-idx", ".idx"))
        return _parse_file(path, lambda content: np.frombuffer(content, np.uint8, offset=header).reshape(shape))

    return [
        (
            read_idx(f"{split}-images-idx3-ubyte", 16, (-1, 28, 28, 1)),
            read_idx(f"{split}-labels-idx1-ubyte", 8, (-1,)).astype(np.int64),
        )
        for split in ("train", "t10k")
    ]


def read_usps(paths: list[Path]) -> list[Split]:
    """Read zip.train and zip.test, LIBSVM's usps and usps.t, or usps.h5."""
    if hdf5 := _find_file(paths, "usps.h5"):
        tables = [_parse_file(hdf5, partial(_parse_hdf5_table, split=split)) for split in ("train", "test")]
    else:
        tables = [
            _parse_file(_require_file(paths, *names), _parse_text_table)
            for names in (("zip.train", "usps"), ("zip.test", "usps.t"))
        ]
    splits = []
    for table in tables:
        labels, values = table[:, 0].astype(np.int64), table[:, 1:]
        values = (values + 1) / 2 if values.min() < 0 else values
        if not (values.min() >= 0 and values.max() <= 1):
            raise UserError(f"The USPS pixels in {paths[0]} are neither in [-1, 1] nor in [0, 1]. Get another copy.")
        # Rounding to USPS's integer levels first gives every file format the same 8-bit values.
        pixels = ((values * _USPS_LEVELS).round().astype(np.int64) * 255 + _USPS_LEVELS // 2) // _USPS_LEVELS
        splits.append((pixels.astype(np.uint8).reshape(-1, 16, 16, 1), labels - 1 if labels.max() == 10 else labels))
    return splits


def _parse_text_table(content: bytes) -> NDArray[np.float64]:
    if b":" not in content:
        table = np.loadtxt(content.decode("utf-8-sig").splitlines(), ndmin=2)
    else:
        from sklearn.datasets import load_svmlight_file

        values, labels = load_svmlight_file(io.BytesIO(content), n_features=256, zero_based=False)
        table = np.column_stack([labels, values.toarray()])
    return table.reshape(len(table), 257)


def _parse_hdf5_table(content: bytes, split: str) -> NDArray[np.float64]:
    import h5py

    with h5py.File(io.BytesIO(content)) as file:
        labels = file[split]["target"][:]
        return np.column_stack([labels, file[split]["data"][:].reshape(len(labels), 256)])


def has_ganin_files(paths: list[Path]) -> bool:
    return _find_file(paths, "mnist_m_train_labels.txt") is not None


def read_ganin(paths: list[Path]) -> list[Split]:
    """Read MNIST-M as Ganin et al. published it: two directories of 32 x 32 images, each with a list of labels."""
    splits, side = [], _GANIN_SIDE
    for split in ("train", "test"):
        entries = sorted(list_files.read_list(_require_file(paths, f"mnist_m_{split}_labels.txt")))
        names, labels = (
            [name for name, _ in entries],
            image_files.match_class_indices([label for _, label in entries], DIGITS, paths[0]),
        )
        decoded = decoding.decode_images(
            names, labels, Preprocessing(side, side), f"MNIST-M {split}", sort_by_digest=False
        )
        splits.append((np.concatenate([np.empty((0, side, side, 3), np.uint8), *decoded.pixels]), decoded.labels))
    return splits


def find_backgrounds(paths: list[Path]) -> list[Path]:
    """Return the training photos of BSDS500, from the whole data set or from a directory of only those."""
    found = [Path(name) for path in paths for name in image_files.list_images(path)]
    photos = [path for path in found if path.parts[-3:-1] == ("images", "train")] or found
    if len(photos) != BSDS_PHOTO_COUNT:
        raise UserError(
            f"{paths[0]} holds neither Ganin's MNIST-M (mnist_m_train_labels.txt) nor the {BSDS_PHOTO_COUNT} "
            f"training photos of BSDS500: it has {format_count(len(photos), 'image')}."
        )
    return sorted(photos, key=lambda path: path.name)


def read_backgrounds(paths: list[Path]) -> list[PixelArray]:
    return [
        _parse_file(path, lambda content: np.asarray(Image.open(io.BytesIO(content)).convert("RGB")))
        for path in find_backgrounds(paths)
    ]


def blend_digits(splits: list[Split], photos: Sequence[PixelArray]) -> list[Split]:
    """Replace each digit by its absolute difference from a random patch of a photo."""
    random = np.random.RandomState(0)  # This generator's stream is frozen across NumPy versions.
    blended = []
    for digits, labels in splits:
        side = digits.shape[1]
        results = np.empty((len(digits), side, side, 3), np.uint8)
        for row, digit in enumerate(digits):
            photo = photos[random.randint(len(photos))]
            y, x = (random.randint(extent - side + 1) for extent in photo.shape[:2])
            results[row] = np.abs(photo[y : y + side, x : x + side].astype(np.int16) - digit)
        blended.append((results, labels))
    return blended


def resize_digits(pixels: PixelArray, side: int, resample: Resample = "bilinear") -> PixelArray:
    if pixels.shape[1] == side:
        return pixels
    images = (
        Image.fromarray(image.squeeze()).resize((side, side), Image.Resampling[resample.upper()]) for image in pixels
    )
    return np.stack([np.asarray(image) for image in images]).reshape(len(pixels), side, side, -1)


def assemble_domain(splits: list[Split], domain: Domain, side: int) -> DecodedDomain:
    """Check the two splits against the known counts, and join them."""
    for name, count, (pixels, labels) in zip(("training", "test"), (domain.train, domain.test), splits, strict=True):
        if not len(pixels) == len(labels) == count:
            raise UserError(
                f"This copy of {domain.name} has {len(pixels):,} {name} images and {len(labels):,} labels; "
                f"the data set has {count:,}. Get a complete copy."
            )
        if set(labels) != set(range(10)):
            raise UserError(
                f"The {name} labels of this copy of {domain.name} are not the ten digits. Get another copy."
            )
    pixels = np.concatenate([resize_digits(pixels, side) for pixels, _ in splits])
    digests = np.fromiter((decoding.compute_digest(image.tobytes()) for image in pixels), np.uint64, len(pixels))
    # The digests are those of the bilinear images, so that every filter has the same validation split.
    if (resample := Preprocessing.from_domain(domain, side).resample) != "bilinear":
        pixels = np.concatenate([resize_digits(pixels, side, resample) for pixels, _ in splits])
    return DecodedDomain([pixels], pixels.shape, np.concatenate([labels for _, labels in splits]), digests, [])


def _find_file(paths: list[Path], *names: str) -> Path | None:
    """Find a file with one of `names`, compressed or not, under a directory or beside a file of `paths`."""
    expected_names = {normalize_name(name) + suffix for name in names for suffix in ("", ".gz", ".bz2")}
    for path in paths:
        candidates = (
            map(Path, image_files.walk_files(path)) if path.is_dir() else [path, *sorted(path.parent.iterdir())]
        )
        if found := next(
            (file for file in candidates if normalize_name(file.name) in expected_names and file.is_file()), None
        ):
            return found
    return None


def _require_file(paths: list[Path], *names: str) -> Path:
    if found := _find_file(paths, *names):
        return found
    raise UserError(
        f"No file named {' or '.join(names)} is in {', '.join(map(str, paths))}. Give the directory that holds it."
    )


def _parse_file(path: Path, parse: Callable[[bytes], NDArray[np.generic]]) -> NDArray:
    openers = {".gz": gzip.decompress, ".bz2": bz2.decompress}
    content = path.read_bytes()
    try:
        return parse(openers.get(path.suffix, bytes)(content))
    except _PARSE_ERRORS as error:
        raise UserError(f"{path} is truncated or in another format ({error}). Get another copy.") from error
