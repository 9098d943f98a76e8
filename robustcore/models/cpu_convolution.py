"""Faster fp32 convolutions for training on a CPU: Winograd's algorithm, and weight gradients as matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.models import winograd

_MIN_CHANNEL_COUNT = 64  # With fewer, oneDNN's weight gradient is as fast as a matrix product.


def list_supported_layers(model: nn.Module) -> list[nn.Conv2d]:
    return [
        layer
        for layer in model.modules()
        if type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and (layer.kernel_size, layer.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNEL_COUNT
    ]


@contextmanager
def use_fast_kernels(layers: list[nn.Conv2d]) -> Iterator[None]:
    """Within this block, `layers` run `_Convolution`. With activation checkpointing, it must span the backward pass."""
    for layer in layers:
        vars(layer)["_conv_forward"] = partial(_convolve, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer._conv_forward


def _convolve(layer: nn.Conv2d, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.overrides.has_torch_function_unary(inputs):  # Such as interval bounds, which override `F.conv2d`.
        return nn.Conv2d._conv_forward(layer, inputs, weight, bias)
    return _Convolution.apply(layer, inputs, weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: nn.Conv2d, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.layer = layer
        context.tile_size = (layer.kernel_size, layer.stride) == ((3, 3), (1, 1)) and winograd.choose_tile_size(inputs)
        if context.tile_size:
            # `detach` returns no view of a local tensor, so a later layer may modify the output in place.
            return winograd.convolve(inputs, winograd.transform_weight(weight, context.tile_size), bias).detach()
        return F.conv2d(inputs, weight, bias, layer.stride, layer.padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), layer, tile_size = context.saved_tensors, context.layer, context.tile_size
        _, needs_input, needs_weight, needs_bias = context.needs_input_grad
        if torch.is_grad_enabled():  # Winograd's in-place operators have no second derivative.
            tile_size = None
        input_gradient = weight_gradient = None
        if needs_input and tile_size:
            input_gradient = winograd.convolve(gradient, winograd.transform_weight(weight, tile_size, is_backward=True))
        elif needs_input:
            geometry = layer.stride, layer.padding, [1, 1], False, [0, 0], 1
            input_gradient = torch.ops.aten.convolution_backward(
                gradient, inputs, weight, None, *geometry, [True, False, False]
            )[0]
        if needs_weight and tile_size:
            weight_gradient = winograd.compute_weight_gradient(inputs, gradient, tile_size)
        elif needs_weight:
            weight_gradient = _compute_weight_gradient(layer, inputs, gradient)
        return None, input_gradient, weight_gradient, gradient.sum(dim=(0, 2, 3)) if needs_bias else None


def _compute_weight_gradient(layer: nn.Conv2d, inputs: Tensor, gradient: Tensor) -> Tensor:
    """Multiply the output gradient's pixels by the input windows that produced them."""
    side, padding = layer.kernel_size[0], int(layer.padding[0])
    pixels = (F.pad(inputs, [padding] * 4) if padding else inputs).permute(0, 2, 3, 1)
    windows = pixels.unfold(1, side, layer.stride[0]).unfold(2, side, layer.stride[1]).permute(0, 1, 2, 4, 5, 3)
    product = gradient.permute(0, 2, 3, 1).flatten(0, 2).T @ windows.reshape(-1, side * side * inputs.shape[1])
    return product.view(-1, side, side, inputs.shape[1]).permute(0, 3, 1, 2)
