"""Run a method's training steps: eagerly on a CPU, and as CUDA graphs on a GPU."""

from collections.abc import Hashable
from contextlib import nullcontext

import torch

from robustcore.models import cpu_convolution
from robustcore.runtime import distributed, randomness
from robustcore.runtime.isolation import set_cuda_determinism
from robustcore.runtime.terminal import log_message
from robustcore.training import memory
from robustcore.training.graphs import GraphedUpdate, StateSnapshot
from robustcore.training.method import Batch, Method, Scalars


class StepRunner:
    """Owns the optimisers of `method`. `use_graphs=False` runs eagerly on a GPU too."""

    def __init__(self, method: Method, use_graphs: bool = True) -> None:
        self.method = method.to(method.device).train()
        if method.schedule.compute.checkpoint_activations:
            memory.enable_activation_checkpointing(method)
        self.optimizers = method.build_optimizers()
        self.is_cuda, self.is_first_update = method.device.type == "cuda", True
        self.strict_determinism = self.is_cuda and method.schedule.compute.deterministic
        is_fp32_on_cpu = not self.is_cuda and method.dtype == torch.float32
        self.fast_convolutions = cpu_convolution.list_supported_layers(method.model) if is_fp32_on_cpu else []
        self.graphs: GraphedUpdate | None = None
        method.execution_info |= {"mode": "eager"} | (
            {"deterministic": self.strict_determinism} if self.is_cuda else {}
        )
        if self.is_cuda and use_graphs and method.supports_graphs and distributed.get_world_size() == 1:
            self.graphs = GraphedUpdate(method, self.optimizers, self._update_eagerly)

    def run(self, step: int) -> Scalars:
        """Take the optimiser step of that index, and return its scalars without waiting for the device."""
        method = self.method
        with set_cuda_determinism(method.schedule.compute.deterministic) if self.is_cuda else nullcontext():
            randomness.reseed(method.device, method.seed, step)
            method.before_step(step)
            for optimizer in self.optimizers:
                optimizer.set_progress(step / method.schedule.steps)
            phase = method.get_phase(step)
            return (self.graphs or self._update_eagerly)(method.load_batch(step), phase)

    def _update_eagerly(self, batch: Batch, phase: Hashable) -> Scalars:
        if not self.strict_determinism:
            return self._update(batch, phase)
        # Attention kernels are deterministic only in torch's strict mode, where some other operators raise an error.
        snapshot = StateSnapshot(self.method, self.optimizers) if self.is_first_update else None
        self.is_first_update = False
        try:
            with set_cuda_determinism(True, strict=True):
                return self._update(batch, phase)
        except RuntimeError as error:
            if snapshot is None or "deterministic" not in str(error):
                raise
            log_message(f"A resumed run will not be bit-exact: {str(error).partition(',')[0]}.", "yellow")
        snapshot.restore()
        self.strict_determinism = self.method.execution_info["deterministic"] = False
        return self._update(batch, phase)

    def _update(self, batch: Batch, phase: Hashable) -> Scalars:
        with cpu_convolution.use_fast_kernels(self.fast_convolutions):
            scalars = self.method.update(batch, phase, self.optimizers)
        statistics = (buffer for name, buffer in self.method.named_buffers() if "running_" in name)
        distributed.all_reduce_mean(statistics)
        # Stacking copies the values, so none of them aliases a buffer that a later step overwrites.
        values = torch.stack([value.detach().float() for value in scalars.values()])
        return dict(zip(scalars, values.unbind(), strict=True))
