"""Isolate a computation from the process-wide torch state of a calling program, in both directions."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch


@contextmanager
def isolate_torch_state(device: torch.device) -> Iterator[None]:
    """Run the block with fixed torch settings, then restore the caller's settings, threads and random state.

    Inside the block, gradients are enabled, autocast and inference mode are off, new tensors are fp32 on the CPU,
    and fp32 operators do not use TF32.
    """
    with ExitStack() as stack:

        def override(get_value: Callable[[], Any], set_value: Callable[[Any], Any], value: Any) -> None:
            stack.callback(set_value, get_value())
            set_value(value)

        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in {"cpu", device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        override(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
        stack.enter_context(set_tf32(False))
        stack.enter_context(override_attributes(torch.backends.cudnn, deterministic=True, benchmark=False))
        yield


@contextmanager
def set_tf32(enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 in a GPU's fp32 convolutions. Matrix products and the CPU always use full precision."""
    backends: Any = torch.backends
    operators = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    with ExitStack() as stack:
        for operator in [*operators, backends.mkldnn.conv]:
            stack.enter_context(override_attributes(operator, fp32_precision=operator.fp32_precision))
        # torch has two APIs for these flags. The older getters raise an error after the newer setters were used,
        # and torch itself calls them, so the block sets both.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = enabled
        backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "tf32" if enabled else "ieee"
        backends.mkldnn.conv.fp32_precision = "ieee"
        yield


@contextmanager
def set_cuda_determinism(enabled: bool, strict: bool = False) -> Iterator[None]:
    """Select deterministic kernels, or else let cuDNN autotune. With `strict`, an operator that has none raises."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(enabled, warn_only=not strict)
    try:
        with (
            override_attributes(torch.backends.cudnn, deterministic=enabled, benchmark=not enabled),
            override_attributes(torch.utils.deterministic, fill_uninitialized_memory=False),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


@contextmanager
def override_attributes(target: object, **values: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield
