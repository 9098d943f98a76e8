"""Choose the precision in which a model trains."""

import torch
from torch import Tensor, nn

from robustcore.models.classifier import Classifier
from robustcore.runtime import devices
from robustcore.runtime.terminal import log_message


def choose_training_dtype(model: Classifier, precision: str, device: torch.device) -> torch.dtype:
    dtype = devices.get_training_dtype(precision, device)
    if dtype == torch.bfloat16 and device.type == "cpu" and _has_single_pixel_convolution(model):
        size = model.architecture.size
        log_message(f"Training in fp32: the CPU's bf16 kernels are wrong for this network at {size} x {size} pixels.")
        return torch.float32
    return dtype


@torch.no_grad()
def _has_single_pixel_convolution(model: Classifier) -> bool:
    """Whether a padded convolution reads a 1 x 1 map, for which oneDNN returns an uninitialised weight gradient."""
    input_sides: list[int] = []

    def record_input_side(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        input_sides.append(min(inputs[0].shape[2:]))

    padded = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and max(layer.kernel_size) > 1]
    hooks = [layer.register_forward_pre_hook(record_input_side) for layer in padded]
    was_training, size = model.training, model.architecture.size
    model.eval()(torch.zeros(1, 3, size, size))
    model.train(was_training)
    for hook in hooks:
        hook.remove()
    return 1 in input_sides
