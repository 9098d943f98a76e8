"""An Accelerator of our own, independent of the caller's and of the ACCELERATE_* environment variables."""

import os
from collections.abc import Callable
from contextlib import ExitStack

import torch

from robustcore.runtime.isolation import override_attributes


def prepare_optimizer(
    optimizer: torch.optim.Optimizer, device: torch.device
) -> tuple[torch.optim.Optimizer, Callable[..., None]]:
    """Return the optimiser as Accelerate wraps it, and the accelerator's `backward`.

    Accelerate keeps its device, precision and gradient accumulation in class-level dicts. Objects that are created
    while those are replaced keep the replacements, so they share no state with any other Accelerator.
    """
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState, PartialState

    with ExitStack() as stack:
        for state_class in (PartialState, AcceleratorState, GradientState):
            stack.enter_context(override_attributes(state_class, _shared_state={}))
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
        stack.callback(os.environ.update, hidden)
        # Method.embed autocasts the network alone; Accelerate's mixed precision would include the losses.
        accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no", device_placement=False)
        return accelerator.prepare_optimizer(optimizer), accelerator.backward
