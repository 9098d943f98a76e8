"""Adapt a third-party torch.nn.Module to the interface that attacks need: RGB pixels to differentiable fp32 logits."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robustcore.errors import UserError
from robustcore.runtime.terminal import log_message

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # They sum to 1, so an L-inf radius is the same in RGB and in grayscale.
LUMA_L2_GAIN = math.hypot(*_LUMA_WEIGHTS)  # The largest L2 distance in grayscale, for a distance of 1 in RGB.
_MAX_LOGIT = 1e30  # Replaces infinite logits, which would make the attack objectives NaN.


@dataclass(frozen=True)
class ExternalModel:
    """Maps [N, 3, H, W] pixels to [N, K] logits with K >= 2, and never modifies its input."""

    module: nn.Module
    is_grayscale: bool = False
    is_differentiable: bool = True
    returns_probabilities: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        logits = self.compute_outputs(images)
        if self.returns_probabilities:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        if logits.shape[1] == 1:  # The log-odds of class 1 in a binary model.
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        # The zero term gives a model that detaches its input a gradient of zero, which the masking check reports.
        return logits.clamp(-_MAX_LOGIT, _MAX_LOGIT) + 0 * images[:, :1, 0, 0]

    def convert_images(self, images: Tensor) -> Tensor:
        """Return a contiguous copy of `images` with the module's channel count."""
        inputs = images.clone(memory_format=torch.contiguous_format)
        if self.is_grayscale:
            return (inputs * inputs.new_tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(dim=1, keepdim=True)
        return inputs

    def compute_outputs(self, images: Tensor) -> Tensor:
        """Return the module's own outputs, as an [N, K] tensor."""
        inputs = self.convert_images(images)
        if len(inputs) == 1:  # squeeze() in the module would remove the batch dimension.
            inputs = inputs.repeat(2, 1, 1, 1)
        with torch.set_grad_enabled(self.is_differentiable and torch.is_grad_enabled()):
            outputs = extract_logits(self.module(inputs if self.is_differentiable else inputs.detach()))
        if outputs.shape[:1] != inputs.shape[:1] or sum(length > 1 for length in outputs.shape[1:]) > 1:
            raise ValueError(f"the output has shape {list(outputs.shape)}, expected [{len(inputs)}, class_count]")
        return outputs.reshape(len(inputs), -1)[: len(images)].to(images.device, torch.float32, copy=True)


def freeze_module(module: nn.Module, device: torch.device) -> None:
    """Move `module` to the device, in fp32 and eval mode, without parameter gradients."""
    module.to(device)
    module.float()
    try:
        module.eval()  # An overridden train() may return None.
    except NotImplementedError:  # A torch.export module keeps the mode that it was exported in.
        for submodule in module.modules():
            submodule.training = False
    for parameter in module.parameters():
        parameter.requires_grad_(False)


def count_outputs(module: nn.Module, size: int, device: torch.device) -> int:
    """Return the number of classes of a frozen module that takes `size` x `size` images."""
    return max(2, _detect_channels(module, torch.rand(2, 3, size, size, device=device))[1].shape[1])


def wrap_module(module: nn.Module, images: Tensor) -> ExternalModel:
    """Detect the conventions of a frozen module from its behaviour on the sample `images`."""
    model, outputs = _detect_channels(module, images)
    if model.is_grayscale:
        log_message("The model takes 1 input channel. The images are converted to grayscale.")
    if bool(((outputs >= 0) & (outputs <= 1)).all()):
        if outputs.shape[1] == 1:
            raise UserError("The model's single output lies in [0, 1]. Return the logit from before the sigmoid.")
        if torch.allclose(outputs.sum(dim=1), outputs.new_ones(()), atol=1e-4):
            log_message("The model returns probabilities. The attacks use their logarithms as logits.")
            model = replace(model, returns_probabilities=True)
    try:
        inputs = images[:2].detach().requires_grad_()
        torch.autograd.grad(model(inputs).sum(), inputs)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        log_message(f"The model is not differentiable: {error}")
        model = replace(model, is_differentiable=False)
    return model


@torch.no_grad()
def _detect_channels(module: nn.Module, images: Tensor) -> tuple[ExternalModel, Tensor]:
    """Return the model with the channel count that it accepts, and its outputs for `images`."""

    def probe(model: ExternalModel) -> tuple[ExternalModel, Tensor]:
        model.compute_outputs(images[[0, 0, 0]])  # Attacks need a variable batch size.
        model.compute_outputs(images[:1])
        return model, model.compute_outputs(images)

    try:
        return probe(ExternalModel(module))
    except UserError:
        raise
    except Exception as error:  # The module is the user's code.
        with suppress(Exception):
            return probe(ExternalModel(module, is_grayscale=True))
        size = images.shape[-1]
        raise UserError(
            f"The model fails on fp32 input of shape [N, 3, {size}, {size}] and [N, 1, {size}, {size}] "
            f"({type(error).__name__}: {error}). It must accept any batch size N. Set its input size with --size."
        ) from error


def extract_logits(outputs: object) -> Tensor:
    """Return the entry or attribute `logits` of a structured output, or its only tensor."""
    outputs = outputs.get("logits", outputs) if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
    values = (
        outputs.values()
        if isinstance(outputs, Mapping)
        else outputs
        if isinstance(outputs, tuple | list)
        else [outputs]
    )
    tensors = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    if len(tensors) != 1:
        raise UserError(
            f"The model returns a {type(outputs).__name__} with {len(tensors)} floating-point tensors. "
            "Return one [N, class_count] tensor of logits, or a dict with the key 'logits'."
        )
    return tensors[0]
