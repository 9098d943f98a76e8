"""Capture a method's update as one CUDA graph for each phase, and verify each graph against an eager step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustcore.runtime.cuda_graphs import capture_graph, record_device_waits
from robustcore.runtime.terminal import log_message
from robustcore.training.method import Batch, Method, Scalars
from robustcore.training.optimizers import ScheduledOptimizer

# Eager steps before a capture. They create the optimiser's state and let cuDNN select its kernels.
WARMUP_STEP_COUNT = 2
# With nondeterministic kernels, a replay may be this many times further from an eager step than two eager steps are.
_NOISE_FACTOR = 4


class StateSnapshot:
    """A copy of all that an update modifies: parameters, buffers, optimiser state and the device's random state."""

    def __init__(self, method: Method, optimizers: list[ScheduledOptimizer]) -> None:
        self.method, self.random_state = method, torch.cuda.get_rng_state(method.device)
        self.tensors = [parameter.detach() for parameter in method.parameters()] + list(method.buffers())
        self.tensors += [tensor for optimizer in optimizers for tensor in optimizer.list_state_tensors()]
        self.copies = [tensor.clone() for tensor in self.tensors]

    def restore(self) -> None:
        """Write the copies back in place, so that a graph's addresses stay valid."""
        for tensor, copy in zip(self.tensors, self.copies, strict=True):
            tensor.copy_(copy)
        self.method.zero_grad()
        torch.cuda.set_rng_state(self.random_state, self.method.device)


@dataclass
class _PhaseGraph:
    signature: object
    eager_step_count: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    is_verified: bool = False
    inputs: Batch = field(default_factory=dict)
    output_names: list[str] = field(default_factory=list)
    outputs: Tensor = field(default_factory=Tensor)

    def replay(self, batch: Batch) -> Scalars:
        assert self.graph is not None
        for name, tensor in batch.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return dict(zip(self.output_names, self.outputs.clone().unbind(), strict=True))


class GraphedUpdate:
    """Equivalent to `update`. If capture or verification fails, it reports why and calls `update` from then on."""

    def __init__(
        self, method: Method, optimizers: list[ScheduledOptimizer], update: Callable[[Batch, Hashable], Scalars]
    ) -> None:
        self.method, self.optimizers, self.update = method, optimizers, update
        self.modules = list(method.modules())
        self.phases: dict[Hashable, _PhaseGraph] = {}
        self.is_disabled = False

    def __call__(self, batch: Batch, phase: Hashable) -> Scalars:
        if self.is_disabled:
            return self.update(batch, phase)
        signature = self._compute_signature(batch)
        if phase not in self.phases or self.phases[phase].signature != signature:
            self.phases[phase] = _PhaseGraph(signature)
        if self.phases[phase].is_verified:
            return self.phases[phase].replay(batch)
        if self.phases[phase].graph is not None:
            return self._verify(batch, phase)
        return self._warm_up(batch, phase)

    def _compute_signature(self, batch: Batch) -> object:
        """Return the host state that a graph freezes. A change, such as a reassigned buffer, forces a new capture."""
        attributes = vars(self.method).values()
        tensors = [value for value in attributes if isinstance(value, Tensor) and self._is_on_device(value)]
        tensors += [buffer for module in self.modules for buffer in module._buffers.values() if buffer is not None]
        return (
            [(name, tensor.shape, tensor.dtype) for name, tensor in batch.items()],
            [tensor.data_ptr() for tensor in tensors],
            [value for value in attributes if isinstance(value, int | float)],
            [module.training for module in self.modules],
        )

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.method.device.type

    def _warm_up(self, batch: Batch, phase: Hashable) -> Scalars:
        entry = self.phases[phase]
        entry.eager_step_count += 1
        if entry.eager_step_count < WARMUP_STEP_COUNT:
            return self.update(batch, phase)
        with record_device_waits() as waits:
            scalars = self.update(batch, phase)
        if waits:
            self._disable(f"the update waits for the device at {waits[0]}")
        elif not all(map(self._is_on_device, batch.values())):
            self._disable("load_batch returns a tensor that is not on the device")
        else:
            self._capture(entry, batch, phase)
        return scalars

    def _capture(self, entry: _PhaseGraph, batch: Batch, phase: Hashable) -> None:
        def run_update() -> None:
            scalars = self.update(entry.inputs, phase)
            entry.output_names, entry.outputs = list(scalars), torch.stack(list(scalars.values()))

        entry.inputs = {name: tensor.clone() for name, tensor in batch.items()}
        snapshot = StateSnapshot(self.method, self.optimizers)
        try:
            # The graphs of all phases share one memory pool: they never run concurrently.
            entry.graph = capture_graph(run_update, next((p.graph for p in self.phases.values() if p.graph), None))
        except RuntimeError as error:
            self._disable(f"capture failed: {str(error).splitlines()[0]}")
        snapshot.restore()

    def _verify(self, batch: Batch, phase: Hashable) -> Scalars:
        """Run a step that is later than the captured one both ways. The eager result is the one that is kept."""
        snapshot = StateSnapshot(self.method, self.optimizers)

        def run_from_snapshot(update: Callable[[], Scalars]) -> tuple[Scalars, list[Tensor]]:
            snapshot.restore()
            scalars = update()
            return scalars, [*scalars.values(), *(tensor.clone() for tensor in snapshot.tensors)]

        _, replayed = run_from_snapshot(lambda: self.phases[phase].replay(batch))
        try:
            scalars, expected = run_from_snapshot(lambda: self.update(batch, phase))
            if error := _measure_distance(replayed, expected):
                scalars, repeated = run_from_snapshot(lambda: self.update(batch, phase))
                if not error <= _NOISE_FACTOR * _measure_distance(repeated, expected):
                    self._disable(f"a replay differs from an eager step by {error:.3g}")
                    return scalars
        except torch.OutOfMemoryError:
            self._disable("the device has too little memory for both the graph and an eager step")
        else:
            self.phases[phase].is_verified, self.method.execution_info["mode"] = True, "cuda-graph"
            torch.cuda.empty_cache()  # Replays use the graph's own pool, not the blocks that eager steps cached.
            return scalars
        return run_from_snapshot(lambda: self.update(batch, phase))[0]

    def _disable(self, reason: str) -> None:
        log_message(f"Training without CUDA graphs, because {reason}.", "yellow")
        self.method.execution_info |= {"mode": "eager", "reason": reason}
        self.is_disabled = True
        self.phases.clear()


def _measure_distance(left: list[Tensor], right: list[Tensor]) -> float:
    """Return the Euclidean distance between two lists of tensors."""
    if len(left) != len(right):
        return torch.inf
    return float(torch.stack([torch.dist(a.float(), b.float()) for a, b in zip(left, right, strict=True)]).norm())
