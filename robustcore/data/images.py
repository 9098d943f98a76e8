"""Data sets as training reads them: stored as bytes, and converted to augmented float batches on the device.

`ImageDataset` has no labels. It is all that an adaptation method receives of the target domain.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustcore.config import Augmentation
from robustcore.data.augmentation import TRANSFORMS, crop_randomly
from robustcore.data.preprocessing import PixelArray
from robustcore.runtime.devices import get_free_memory, to_device

_MAX_RESIDENT_FRACTION = 0.2  # Of a GPU's free memory, for one data set.
_UPLOAD_ROW_COUNT = 1024


class PixelRows(Protocol):
    """[N, side, side, 1 or 3] bytes, in memory or in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: NDArray[np.int64], /) -> PixelArray: ...


class _DeviceCache:
    """Keeps all pixels on a GPU once as many rows have been copied there as the data set has, if they fit.

    Other rows are copied asynchronously, so the host reads the next batch while the device works on this one.
    """

    def __init__(self) -> None:
        self.copied_row_count = 0
        self.pixels: Tensor | None = None

    def read_rows(self, pixels: PixelRows, rows: Tensor, device: torch.device) -> Tensor:
        if device.type == "cuda" and self.pixels is not None:
            return self.pixels.index_select(0, to_device(rows, self.pixels.device)).to(device)
        if device.type == "cuda":
            self.copied_row_count += len(rows)
            if self.copied_row_count > pixels.shape[0]:
                self.copied_row_count = 0
                self._upload(pixels, device)
        return to_device(torch.from_numpy(pixels[rows.numpy()]), device)

    def _upload(self, pixels: PixelRows, device: torch.device) -> None:
        if math.prod(pixels.shape) <= _MAX_RESIDENT_FRACTION * get_free_memory(device):
            self.pixels = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
            for start in range(0, len(self.pixels), _UPLOAD_ROW_COUNT):
                chunk = self.pixels[start : start + _UPLOAD_ROW_COUNT]
                chunk.copy_(torch.from_numpy(pixels[np.arange(start, start + len(chunk))]))


@dataclass(frozen=True)
class ImageDataset:
    pixels: PixelRows
    rows: Tensor  # The rows of `pixels` that belong to this data set.
    size: int  # The side of the model's input, at most the stored side.
    cache: _DeviceCache = field(default_factory=_DeviceCache, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Tensor, device: torch.device, augmentation: Augmentation = "none") -> Tensor:
        """Return [N, 3, size, size] pixels in [0, 1], channels last. `indices` are on the CPU."""
        stored = self.cache.read_rows(self.pixels, self.rows[indices], device)
        if augmentation.startswith("crop"):
            cropped = crop_randomly(stored, self.size, flip_probability=0.5 * ("flip" in augmentation))
        else:
            start = (stored.shape[1] - self.size) // 2
            cropped = stored[:, start : start + self.size, start : start + self.size]
        images = cropped.permute(0, 3, 1, 2).float().div_(255)
        for transform in TRANSFORMS[augmentation]:
            images = transform(images)
        return images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)

    def select(self, indices: Tensor) -> "ImageDataset":
        return replace(self, rows=self.rows[indices])

    def sample(self, limit: int | None) -> "ImageDataset":
        return self.select(_sample_indices(len(self), limit))


@dataclass(frozen=True)
class LabelledDataset:
    images: ImageDataset
    labels: Tensor
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.images)

    def select(self, indices: Tensor) -> "LabelledDataset":
        return LabelledDataset(self.images.select(indices), self.labels[indices], self.classes)

    def sample(self, limit: int | None) -> "LabelledDataset":
        return self.select(_sample_indices(len(self), limit))


def _sample_indices(count: int, limit: int | None) -> Tensor:
    """Return at most `limit` of `count` indices, drawn with a fixed seed."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:limit].sort().values


def get_inference_batch_size(size: int, device: torch.device) -> int:
    """Return the number of images in a batch outside training, for images of side `size`."""
    return max(2, min(256, 16 * 224**2 // size**2)) * (4 if device.type == "cuda" else 1)
