"""Decode image files in bounded memory, and report all unreadable files in one error."""

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from robustcore.data.cache import DecodedDomain
from robustcore.data.preprocessing import LARGE_IMAGE_PIXELS, PixelArray, Preprocessing
from robustcore.errors import UserError, format_count, format_list
from robustcore.runtime.terminal import show_progress

MAX_PIXELS = 120_000_000
_CHUNK_SIZE = 64  # Files per task of a decoding thread.


def compute_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def compute_file_digests(paths: Sequence[str]) -> NDArray[np.uint64]:
    def hash_file(path: str) -> int:
        with open(path, "rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])

    return np.fromiter(map(hash_file, paths), np.uint64, len(paths))


def open_image(path: str) -> Image.Image:
    """Read the header only. Raise ValueError for an image of more than MAX_PIXELS."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    image = Image.open(path)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")
    return image


def decode_images(
    paths: Sequence[str],
    labels: Sequence[int],
    preprocessing: Preprocessing,
    description: str,
    sort_by_digest: bool = True,
    limit: int | None = None,
) -> DecodedDomain:
    """Decode lazily. The digest order is pseudo-random, so the first `limit` images are a fixed random sample."""
    digests, label_array = compute_file_digests(paths), np.array(labels, np.int64)
    order = (np.lexsort((label_array, digests)) if sort_by_digest else np.arange(len(paths)))[:limit]
    ordered_paths = [paths[index] for index in order]
    shape = (len(order), preprocessing.resize, preprocessing.resize, 3)
    pixels = _iterate_pixels(ordered_paths, preprocessing, description)
    return DecodedDomain(pixels, shape, label_array[order], digests[order], ordered_paths)


def read_in_chunks(
    paths: Iterable[str], preprocessing: Preprocessing, errors: list[str]
) -> Iterator[tuple[list[str], PixelArray]]:
    """Yield the readable files in order, with their pixels. Append a line to `errors` for each other file."""

    def read_image(path: str) -> PixelArray:
        with open_image(path) as image:
            if image.width * image.height <= LARGE_IMAGE_PIXELS:
                return preprocessing.resize_image(image)
        return large_image_pool.submit(read_large_image, path).result()

    def read_large_image(path: str) -> PixelArray:
        with open_image(path) as image:
            return preprocessing.resize_image(image)

    def read_chunk(chunk: list[str]) -> tuple[list[str], PixelArray]:
        readable: list[str] = []
        pixels = np.empty((len(chunk), preprocessing.resize, preprocessing.resize, 3), np.uint8)
        for path in chunk:
            try:
                pixels[len(readable)] = read_image(path)
                readable.append(path)
            except Exception as error:  # Pillow's plugins raise many exception types for a damaged file.
                errors.append(f"{path}: {error}")
        return readable, pixels[: len(readable)]

    worker_count, remaining = min(8, os.cpu_count() or 1), iter(paths)
    chunks = iter(lambda: list(islice(remaining, _CHUNK_SIZE)), [])
    # One thread decodes all large images, so that only one of them is in memory at a time.
    with ThreadPoolExecutor(1) as large_image_pool, ThreadPoolExecutor(worker_count) as pool:
        prefetched = deque(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 2 * worker_count))
        while prefetched:
            yield prefetched.popleft().result()
            prefetched.extend(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 1))


def raise_if_unreadable(errors: list[str]) -> None:
    if errors:
        count = format_count(len(errors), "image")
        raise UserError(f"{count} cannot be read. Convert, replace or remove:{format_list(sorted(errors), None)}")


def _iterate_pixels(paths: list[str], preprocessing: Preprocessing, description: str) -> Iterator[PixelArray]:
    errors: list[str] = []
    with show_progress() as bar:
        task = bar.add_task(f"Decoding {description}", total=len(paths))
        for _, pixels in read_in_chunks(paths, preprocessing, errors):
            bar.advance(task, len(pixels))
            yield pixels
    raise_if_unreadable(errors)
