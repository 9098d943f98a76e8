"""Random transforms of a batch of [N, C, H, W] pixels. Their parameters come from the CPU's global random stream."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.config import Augmentation
from robustcore.runtime.devices import to_device


def crop_randomly(pixels: Tensor, size: int, flip_probability: float) -> Tensor:
    """Crop [N, side, side, C] bytes to `size` at random offsets, and mirror each image with that probability."""
    corners = torch.randint(pixels.shape[1] - size + 1, (len(pixels), 2))
    is_flipped = torch.rand(len(pixels)) < flip_probability
    if not pixels.is_cuda:  # On a CPU, copying slices is several times faster than indexing every pixel.
        crops = [image[y : y + size, x : x + size] for image, (y, x) in zip(pixels, corners.tolist(), strict=True)]
        return torch.stack([crop.flip(1) if flip else crop for crop, flip in zip(crops, is_flipped, strict=True)])
    coordinates = corners[:, :, None] + torch.arange(size)
    coordinates[is_flipped, 1] = coordinates[is_flipped, 1].flip(1)
    rows, columns = to_device(coordinates, pixels.device).unbind(1)
    return pixels[torch.arange(len(pixels), device=pixels.device)[:, None, None], rows[:, :, None], columns[:, None]]


def apply_affine(images: Tensor, strength: float = 1, padding_mode: str = "zeros", elastic_std: float = 0) -> Tensor:
    """At strength 1: zoom by up to 1.57 either way, stretch by 1.16, rotate by 11 degrees and shift by 5%.

    `elastic_std` is the standard deviation of a smooth random displacement, in units of half the side.
    """
    zoom, stretch, angle, right, down = (torch.rand(5, len(images)) * 2 - 1) * strength
    height = (0.45 * zoom).exp()
    width = height * (0.15 * stretch).exp()
    cos, sin = (0.2 * angle).cos(), (0.2 * angle).sin()
    matrices = torch.stack([width * cos, -height * sin, 0.1 * right, width * sin, height * cos, 0.1 * down], dim=1)
    grid = F.affine_grid(to_device(matrices.view(-1, 2, 3), images.device), list(images.shape), align_corners=False)
    if elastic_std:
        coarse = to_device(elastic_std * torch.randn(len(images), 2, 4, 4), images.device)
        grid += F.interpolate(coarse, images.shape[2:], mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False).clamp_(0, 1)


def apply_gamma(images: Tensor) -> Tensor:
    """Raise the pixels to a power from 0.74 to 1.35, which thickens or thins strokes."""
    return images ** to_device((0.6 * torch.rand(len(images), 1, 1, 1) - 0.3).exp(), images.device)


def jitter_colours(images: Tensor, invert: bool) -> Tensor:
    """Scale the contrast by 0.4 to 1 around mid-gray, per channel. With `invert`, negate half of the images."""
    strength, side = torch.rand(2, len(images), 1, 1, 1)
    contrast = (0.4 + 0.6 * strength + 0.25 * torch.randn(len(images), 3, 1, 1)).clamp(-1, 1)
    if invert:
        contrast *= (side - 0.5).sign()
    return 0.5 + to_device(contrast, images.device) * (images - 0.5)


def apply_restyle(images: Tensor) -> Tensor:
    """Give two thirds of the images a smooth random shading, then random colours."""
    strength, selector = to_device(torch.rand(2, len(images), 1, 1, 1), images.device)
    coarse = to_device(torch.rand(len(images), 1, 5, 5), images.device)
    shading = strength * F.interpolate(coarse, images.shape[2:], mode="bilinear")
    return torch.where(selector < 1 / 3, images, jitter_colours((images - shading).abs(), invert=True))


# The transforms that follow the crop.
TRANSFORMS: dict[Augmentation, list[Callable[[Tensor], Tensor]]] = {
    "none": [],
    "crop": [],
    "crop-affine": [partial(apply_affine, strength=0.6, padding_mode="border")],
    "crop-flip": [],
    "crop-flip-affine": [partial(apply_affine, strength=0.6, padding_mode="border")],
    "affine": [apply_affine],
    "affine-colour": [apply_affine, partial(jitter_colours, invert=False)],
    "affine-colour-invert": [apply_affine, partial(jitter_colours, invert=True)],
    "affine-restyle": [partial(apply_affine, padding_mode="border"), apply_restyle],
    "elastic": [partial(apply_affine, strength=0.3, padding_mode="border", elastic_std=0.06), apply_gamma],
}
