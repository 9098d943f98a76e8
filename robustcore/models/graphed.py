"""Replay a frozen model's forward pass and input gradient as CUDA graphs, for attacks that are written elsewhere."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustcore.runtime.cuda_graphs import capture_graph, record_device_waits
from robustcore.runtime.terminal import log_message

_MIN_CAPACITY = 8
_MAX_PIXEL_COUNT = 2**21  # For a larger batch, launching the kernels takes less time than running them.
_EAGER_CALL_COUNT = 24  # A capture costs about as much as this many eager calls lose.


class GraphedModel:
    """Equals `model`, a function of single images. Batches are padded to a power of two, each with its own graphs.

    A backward pass is valid only until the next forward pass with gradients. A model that cannot be captured runs
    eagerly.
    """

    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        self.model = model
        self.call_counts: Counter[tuple[int, bool]] = Counter()
        self.graphs: dict[tuple[int, bool], _Passes] = {}
        self.is_disabled = False

    def __call__(self, images: Tensor) -> Tensor:
        capacity = max(_MIN_CAPACITY, 1 << (len(images) - 1).bit_length())
        key = capacity, torch.is_grad_enabled() and images.requires_grad
        self.call_counts[key] += 1
        is_large = capacity * images.shape[2:].numel() > _MAX_PIXEL_COUNT
        if self.is_disabled or is_large or self.call_counts[key] <= _EAGER_CALL_COUNT:
            return self.model(images)
        if key not in self.graphs:
            try:
                self.graphs[key] = _Passes(self.model, images, *key)
            except RuntimeError as error:
                log_message(f"Attacking without CUDA graphs: {str(error).splitlines()[0]}", "yellow")
                self.is_disabled = True
                return self.model(images)
        return _Replay.apply(images, self.graphs[key])


class _Passes:
    def __init__(self, model: Callable[[Tensor], Tensor], example: Tensor, capacity: int, with_gradient: bool) -> None:
        self.images = example.new_zeros(capacity, *example.shape[1:]).contiguous(memory_format=torch.channels_last)
        self.replay_count = 0

        def run_forward() -> None:
            self.leaf = self.images.detach().requires_grad_(with_gradient)
            self.logits = model(self.leaf)

        def run_backward() -> None:
            # The activations are retained, because FAB runs several backward passes for one forward pass.
            (self.gradient,) = torch.autograd.grad(self.logits, self.leaf, self.output_gradient, retain_graph=True)

        with torch.enable_grad():
            with record_device_waits() as waits:
                run_forward()  # cuDNN selects its kernels for this shape.
                self.output_gradient = torch.zeros_like(self.logits)
                if with_gradient:
                    run_backward()
            if waits:
                raise RuntimeError(f"the model waits for the device at {waits[0]}")
            self.forward_graph = capture_graph(run_forward)
            self.backward_graph = capture_graph(run_backward, self.forward_graph) if with_gradient else None


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, passes: _Passes) -> Tensor:
        passes.images[: len(images)] = images
        passes.forward_graph.replay()
        passes.replay_count += 1
        context.passes, context.replay_count = passes, passes.replay_count
        return passes.logits.detach()[: len(images)].clone()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        passes = context.passes
        if passes.replay_count != context.replay_count:
            raise RuntimeError("A later forward pass has overwritten the activations of this backward pass.")
        passes.output_gradient[: len(output_gradient)] = output_gradient
        passes.backward_graph.replay()
        return passes.gradient[: len(output_gradient)].clone(), None
