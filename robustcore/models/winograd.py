"""Winograd's 3 x 3 convolution (Lavin and Gray, CVPR 2016), with a quarter of the multiplications or fewer.

In fp32 on a CPU, oneDNN's direct convolution already runs at the arithmetic peak, so only fewer operations are faster.
The relative error is about 3e-6 with tiles of 4 x 4 outputs, and 5e-5 with tiles of 7 x 7.
"""

from collections.abc import Iterator
from functools import cache
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_TILE_COUNTS = {7: 64, 4: 32}  # By tile size. With fewer tiles, reading the transformed weights dominates.
_MIN_CHANNEL_COUNT = 64  # With fewer, the transforms cost more than the matrix products save.
_MAX_PRODUCTS_PER_PIXEL = 3  # Tiles that overhang the feature map raise this count. The direct algorithm has 9.
_CHUNK_TILE_COUNT = 64  # For each thread, so that a chunk's temporaries stay in the cache.
_INTERPOLATION_POINTS = (0, 1, -1, 1 / 2, -1 / 2, 2, -2, -1 / 4)  # And infinity.


class _Transforms(NamedTuple):
    """The one-dimensional transforms: convolution is `output @ ((weight @ w) * (input @ x))`."""

    input: Tensor
    weight: Tensor
    output: Tensor


def choose_tile_size(inputs: Tensor) -> int | None:
    """Return the fastest tile size for a 3 x 3 convolution of stride 1 and padding 1, or None for the direct one."""
    image_count, channel_count, height, width = inputs.shape
    if not inputs.is_cpu or inputs.dtype != torch.float32 or channel_count < _MIN_CHANNEL_COUNT:
        return None
    product_counts = {}
    for size, min_tile_count in _MIN_TILE_COUNTS.items():
        tile_count = -(-height // size) * -(-width // size)
        product_count = tile_count * (size + 2) ** 2
        if image_count * tile_count >= min_tile_count and product_count <= _MAX_PRODUCTS_PER_PIXEL * height * width:
            product_counts[size] = product_count
    return min(product_counts, key=product_counts.__getitem__, default=None)


def transform_weight(weight: Tensor, tile_size: int, is_backward: bool = False) -> Tensor:
    """Map [outputs, inputs, 3, 3] weights to the matrices for the convolution, or for its input gradient."""
    transform = _build_transforms(tile_size).weight
    if is_backward:  # The input gradient is the convolution with the flipped and transposed kernel.
        return _transform(transform.flip(1), weight.permute(2, 3, 0, 1))
    return _transform(transform, weight.permute(2, 3, 0, 1)).mT


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the channels-last convolution of [N, C, H, W] `inputs` with a result of `transform_weight`."""
    (image_count, _, height, width), size = inputs.shape, isqrt(len(weight)) - 2
    outputs = inputs.new_empty(image_count, -(-height // size), size, -(-width // size), size, weight.shape[2])
    for rows, windows in _iterate_transformed_windows(inputs, size):
        tiles = _transform(_build_transforms(size).output, (windows @ weight).unflatten(0, (size + 2, size + 2)))
        destination = outputs[rows].permute(2, 4, 0, 1, 3, 5)
        if bias is None:
            destination.copy_(tiles.view(destination.shape))
        else:
            torch.add(tiles.view(destination.shape), bias, out=destination)
    return outputs.flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def compute_weight_gradient(inputs: Tensor, gradient: Tensor, tile_size: int) -> Tensor:
    """Return the [outputs, inputs, 3, 3] gradient of the weights, given the `gradient` of the convolution's output."""
    transforms, window_size = _build_transforms(tile_size), tile_size + 2
    total = inputs.new_zeros(window_size**2, gradient.shape[1], inputs.shape[1])
    for rows, windows in _iterate_transformed_windows(inputs, tile_size):
        total.baddbmm_(_transform(transforms.output.T, _extract_tiles(gradient[rows], tile_size, 0)).mT, windows)
    kernels = _transform(transforms.weight.T, total.unflatten(0, (window_size, window_size)))
    return kernels.unflatten(0, (3, 3)).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _iterate_transformed_windows(inputs: Tensor, tile_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield the rows of each chunk of images, and its transformed windows as [window pixels, tiles, channels]."""
    tile_count = -(-inputs.shape[2] // tile_size) * -(-inputs.shape[3] // tile_size)
    chunk_size = -(-_CHUNK_TILE_COUNT * torch.get_num_threads() // tile_count)
    for start in range(0, len(inputs), chunk_size):
        rows = slice(start, start + chunk_size)
        yield rows, _transform(_build_transforms(tile_size).input, _extract_tiles(inputs[rows], tile_size, 1))


def _extract_tiles(images: Tensor, tile_size: int, border: int) -> Tensor:
    """Map [N, C, H, W] to [side, side, tiles, C], where each tile has `border` pixels of its neighbours."""
    (height, width), side = images.shape[2:], tile_size + 2 * border
    padding = [0, 0, border, border + -width % tile_size, border, border + -height % tile_size]
    padded = F.pad(images.permute(0, 2, 3, 1), padding) if any(padding) else images.permute(0, 2, 3, 1)
    return padded.unfold(1, side, tile_size).unfold(2, side, tile_size).permute(4, 5, 0, 1, 2, 3).flatten(2, 4)


def _transform(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply an [M, K] `matrix` along the first two axes of [K, K, A, B] `values`, and return [M * M, A, B]."""
    half = (matrix @ values.flatten(1)).view(len(matrix), len(values), -1)
    return torch.bmm(matrix.expand(len(matrix), -1, -1), half).view(-1, *values.shape[2:])


@cache
@torch.inference_mode(False)
def _build_transforms(tile_size: int) -> _Transforms:
    """Toom and Cook's construction: evaluate polynomials at the points, and interpolate their product."""
    points = torch.tensor(_INTERPOLATION_POINTS[: tile_size + 1], dtype=torch.float64)

    def build_evaluation(coefficient_count: int) -> Tensor:
        at_infinity = torch.eye(coefficient_count, dtype=torch.float64)[-1:]
        return torch.cat([torch.vander(points, coefficient_count, increasing=True), at_infinity])

    matrices = build_evaluation(tile_size + 2).inverse().T, build_evaluation(3), build_evaluation(tile_size).T
    return _Transforms(*(matrix.float().contiguous() for matrix in matrices))
