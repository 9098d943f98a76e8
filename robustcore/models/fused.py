"""Frozen convolutions that are fused with their bias, residual addition and ReLU, and have only an input gradient.

The CPU uses the oneDNN operators to which torch.compile lowers frozen models, and a GPU uses cuDNN's fused operators.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.models import winograd

_MAX_STEM_CHANNELS = 4
_CHANNEL_ALIGNMENT = 8  # Tensor cores need a multiple of this many channels.
_RESNET_MODULES = ("timm.models.resnet", "torchvision.models.resnet")


class FusedLayer(nn.Module):
    """A layer whose input gradient is computed by `run_backward`, in place of autograd."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _FusedFunction.apply(inputs, self)

    def run_forward(self, inputs: Tensor) -> list[Tensor]:
        """Return the output of each convolution. The last one is the layer's output."""
        raise NotImplementedError

    def run_backward(self, gradient: Tensor, input_shape: torch.Size, outputs: list[Tensor]) -> Tensor:
        raise NotImplementedError


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: FusedLayer) -> Tensor:
        outputs = layer.run_forward(inputs.contiguous(memory_format=torch.channels_last))
        context.layer, context.input_shape = layer, inputs.shape
        if layer.relu:  # Without a ReLU nothing is needed, and the next layer may modify the output in place.
            context.save_for_backward(*outputs)
        return outputs[-1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.run_backward(gradient, context.input_shape, context.saved_tensors), None


class FusedConvolution(FusedLayer):
    """Equals `convolution`, followed by a ReLU if `relu`."""

    def __init__(self, convolution: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self.convolution, self.relu = convolution, relu
        self.kernel, self.stride = convolution.kernel_size[0], convolution.stride[0]
        self.padding = int(convolution.padding[0])
        self.packed_weights: dict[str, Tensor] = {}  # Must be cleared when the weights change.

    @staticmethod
    def supports(layer: nn.Module) -> bool:
        if type(layer) is not nn.Conv2d:
            return False
        if layer.weight.is_cuda:
            has_kernels = torch.backends.cudnn.enabled
        else:
            has_kernels = torch.backends.mkldnn.is_available() and (
                layer.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
            )
        # This also excludes the paddings "same" and "valid".
        is_square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
        return (
            has_kernels
            and is_square
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and int(layer.padding[0]) < layer.kernel_size[0]
        )

    def run_forward(self, inputs: Tensor) -> list[Tensor]:
        return [self.convolve(inputs, self.convolution.bias)]

    def run_backward(self, gradient: Tensor, input_shape: torch.Size, outputs: list[Tensor]) -> Tensor:
        return self.backpropagate(_mask_gradient(gradient, *outputs) if self.relu else gradient, input_shape)

    def convolve(self, inputs: Tensor, bias: Tensor | None, addend: Tensor | None = None) -> Tensor:
        if tile_size := self._choose_winograd_tile_size(inputs):
            output = self._convolve_by_winograd(inputs, tile_size, bias, addend, is_backward=False)
            return output.relu_() if self.relu else output
        if "forward" not in self.packed_weights:
            self.packed_weights["forward"] = _pack(self.convolution.weight, self.stride, self.padding, inputs)
        return _convolve(inputs, self.packed_weights["forward"], bias, self.stride, self.padding, self.relu, addend)

    def backpropagate(self, gradient: Tensor, input_shape: torch.Size, addend: Tensor | None = None) -> Tensor:
        """Return the convolution's input gradient plus `addend`, which may be overwritten."""
        weight, stride = self.convolution.weight, self.stride
        if tile_size := self._choose_winograd_tile_size(gradient):
            return self._convolve_by_winograd(gradient, tile_size, None, addend, is_backward=True)
        if self.kernel == 1 and stride > 1 and addend is not None:  # Only the pixels that were read have a gradient.
            addend[:, :, ::stride, ::stride] += self._convolve_gradient(gradient, 1, 0, None)[:, : input_shape[1]]
            return addend
        if self.kernel == stride == 1 and addend is not None and (gradient.is_cuda or weight.dtype == torch.float32):
            rows, gradient_rows = (tensor.permute(0, 2, 3, 1).flatten(0, 2) for tensor in (addend, gradient))
            rows.addmm_(gradient_rows, weight.flatten(1))
            return rows.view(input_shape[0], *input_shape[2:], -1).permute(0, 3, 1, 2)
        if not self._prefers_forward_kernel(gradient, input_shape):
            layout = torch.empty(
                input_shape, dtype=weight.dtype, device=weight.device, memory_format=torch.channels_last
            )
            geometry = [stride] * 2, [self.padding] * 2, [1, 1], False, [0, 0], 1
            result = torch.ops.aten.convolution_backward(
                gradient, layout, weight, None, *geometry, [True, False, False]
            )[0]
        elif stride > 1:
            result = self._backpropagate_by_blocks(gradient, input_shape)
        else:
            return self._convolve_gradient(gradient, 1, self.padding, addend)[:, : input_shape[1]]
        return result if addend is None else result.add_(addend)

    def _prefers_forward_kernel(self, gradient: Tensor, input_shape: torch.Size) -> bool:
        """Return whether the input gradient is faster as a convolution than as a transposed convolution."""
        if input_shape[1] <= _MAX_STEM_CHANNELS:
            return True
        if gradient.is_cuda or self.kernel % self.stride:  # The blocks' kernels would be mostly zeros.
            return False
        # The fp32 kernels are bound by arithmetic, so they gain only if no border is computed in addition.
        return gradient.dtype != torch.float32 or gradient.shape[2:] == input_shape[2:]

    def _choose_winograd_tile_size(self, inputs: Tensor) -> int | None:
        return winograd.choose_tile_size(inputs) if (self.kernel, self.stride, self.padding) == (3, 1, 1) else None

    def _convolve_by_winograd(
        self, inputs: Tensor, tile_size: int, bias: Tensor | None, addend: Tensor | None, is_backward: bool
    ) -> Tensor:
        if (name := f"winograd {tile_size=} {is_backward=}") not in self.packed_weights:
            self.packed_weights[name] = winograd.transform_weight(self.convolution.weight, tile_size, is_backward)
        output = winograd.convolve(inputs, self.packed_weights[name], bias)
        return output if addend is None else output.add_(addend)

    def _backpropagate_by_blocks(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Compute the gradient of each stride x stride block of pixels as the channels of a stride-1 convolution.

        Kernels vectorise over channels, so this is several times faster than a transposed convolution to RGB.
        """
        stride, padding = self.stride, self.padding
        image_count, channel_count, height, width = input_shape
        tap_count = -(-self.kernel // stride)
        # Blocks that lie entirely in the padding are skipped, as long as the far edge of the image is still computed.
        slack = min(stride * (gradient.shape[axis] + tap_count - 1) - input_shape[axis] - padding for axis in (2, 3))
        skipped_count = max(0, min(padding, slack)) // stride
        blocks = self._convolve_gradient(gradient, stride, skipped_count, None)[:, : stride**2 * channel_count]
        row_count, column_count = blocks.shape[2:]
        pixels = blocks.permute(0, 2, 3, 1).reshape(image_count, row_count, column_count, stride, -1).transpose(2, 3)
        result = pixels.reshape(image_count, row_count * stride, column_count * stride, -1).permute(0, 3, 1, 2)
        start = padding - skipped_count * stride
        result = result[:, :, start : start + height, start : start + width]
        shortfall = [0, width - result.shape[3], 0, height - result.shape[2]]
        return F.pad(result, shortfall) if any(shortfall) else result

    def _convolve_gradient(self, gradient: Tensor, stride: int, skipped_count: int, addend: Tensor | None) -> Tensor:
        weight, tap_count = self.convolution.weight, -(-self.kernel // stride)
        padding = tap_count - 1 - skipped_count
        if (name := f"backward {stride=}") not in self.packed_weights:
            padded = F.pad(weight, [0, tap_count * stride - self.kernel] * 2) if self.kernel % stride else weight
            blocks = padded.reshape(*weight.shape[:2], tap_count, stride, tap_count, stride).permute(3, 5, 1, 0, 2, 4)
            flipped = blocks.flatten(0, 2).flip(2, 3) if tap_count > 1 else blocks.flatten(0, 2)
            if weight.is_cuda and addend is None:
                flipped = F.pad(flipped, [0] * 7 + [-len(flipped) % _CHANNEL_ALIGNMENT])
            self.packed_weights[name] = _pack(flipped, 1, padding, gradient)
        return _convolve(gradient, self.packed_weights[name], None, 1, padding, False, addend)


class FusedResidualBlock(FusedLayer):
    """Equals a ResNet block of timm or torchvision whose BatchNorm layers have been folded."""

    relu = True

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        leaves = _list_convolutions(block)
        self.branch: Any = nn.ModuleList(FusedConvolution(leaf, True) for name, leaf in leaves if "." not in name)
        self.shortcut = next((FusedConvolution(leaf, False) for name, leaf in leaves if "." in name), None)

    @staticmethod
    def supports(block: nn.Module) -> bool:
        if type(block).__module__ not in _RESNET_MODULES or type(block).__name__ not in ("BasicBlock", "Bottleneck"):
            return False
        return all(
            type(module) in (nn.Identity, nn.ReLU, nn.Sequential) or FusedConvolution.supports(module)
            for module in list(block.modules())[1:]
        )

    def run_forward(self, inputs: Tensor) -> list[Tensor]:
        *inner, last = self.branch
        outputs = [inputs]
        for layer in inner:
            outputs.append(layer.convolve(outputs[-1], layer.convolution.bias))
        residual, bias = inputs, last.convolution.bias
        if self.shortcut:  # Its bias joins the last one, which saves a pass over the activations.
            residual, bias = self.shortcut.convolve(inputs, None), bias + self.shortcut.convolution.bias
        return [*outputs[1:], last.convolve(outputs[-1], bias, residual)]

    def run_backward(self, gradient: Tensor, input_shape: torch.Size, outputs: list[Tensor]) -> Tensor:
        residual = gradient = _mask_gradient(gradient, outputs[-1])
        for index in range(len(outputs) - 1, 0, -1):
            inputs = outputs[index - 1]
            gradient = _mask_gradient(self.branch[index].backpropagate(gradient, inputs.shape), inputs)
        if self.shortcut:
            return self.shortcut.backpropagate(
                residual, input_shape, self.branch[0].backpropagate(gradient, input_shape)
            )
        return self.branch[0].backpropagate(gradient, input_shape, residual)


def _list_convolutions(block: nn.Module) -> list[tuple[str, nn.Conv2d]]:
    return [(name, module) for name, module in block.named_modules() if isinstance(module, nn.Conv2d)]


def _mask_gradient(gradient: Tensor, output: Tensor) -> Tensor:
    """Return a ReLU's input gradient. On a CPU it runs on the bits as integers, which saves bf16 two conversions."""
    bits = output.dtype if output.is_cuda else torch.int16 if output.element_size() == 2 else torch.int32
    return torch.ops.aten.threshold_backward(gradient.view(bits), output.view(bits), 0).view(gradient.dtype)


def _pack(weight: Tensor, stride: int, padding: int, example: Tensor) -> Tensor:
    weight = weight.contiguous(memory_format=torch.channels_last)
    if weight.is_cuda:
        return weight
    return torch.ops.mkldnn._reorder_convolution_weight(weight, [padding] * 2, [stride] * 2, [1, 1], 1, example.shape)


def _convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, relu: bool, addend: Tensor | None
) -> Tensor:
    """Return the convolution plus `bias` and `addend`, followed by a ReLU if `relu`."""
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    strides, paddings, dilations = [stride] * 2, [padding] * 2, [1, 1]
    if not inputs.is_cuda:
        operator, geometry = torch.ops.mkldnn._convolution_pointwise, (paddings, strides, dilations, 1)
        if addend is None:
            return operator.default(inputs, weight, bias, *geometry, "relu" if relu else "none", [], "")
        return operator.binary(inputs, addend, weight, bias, *geometry, "add", None, "relu" if relu else None, [], None)
    if not relu:
        output = F.conv2d(inputs, weight, bias, strides, paddings)
        return output if addend is None else output.add_(addend)
    if addend is None:
        return torch.cudnn_convolution_relu(inputs, weight, bias, strides, paddings, dilations, 1)
    return torch.cudnn_convolution_add_relu(inputs, weight, addend, 1, bias, strides, paddings, dilations, 1)
