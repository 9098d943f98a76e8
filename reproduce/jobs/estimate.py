"""The optimiser steps, FLOPs, memory, disk and time of jobs, from their profiles. Imports no torch.

A pass is the work of one forward pass of one image. An input gradient adds one pass, and a weight gradient another.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from reproduce.jobs.plan import Job
from robustcore.config import Schedule, parse_attack
from robustcore.data.catalog import SplitSpec
from robustcore.data.paths import DataPaths
from robustcore.jobs import JobSpec

CURVE_POINT_COUNT, CURVE_ATTACK = 10, "pgd-20"
GRAPH_CALL_SECONDS = 1e-4  # Assumed latency of one forward or backward call within a CUDA graph.
_JOB_OVERHEAD_SECONDS = 0.2  # Loading, logging and saving.
# Assumed fractions of the images that survive an attack, and hence need all its iterations.
_ROBUST_PHOTO_FRACTION, _ROBUST_DIGIT_FRACTION, _UNDEFENDED_FRACTION = 0.45, 0.75, 0.1
_BASE_MEMORY_BYTES = 0.8e9  # torch's libraries, or the CUDA context.
_ACTIVATION_FACTOR = 1.5  # For the temporaries of the backward pass, and for fragmentation.


class Device(NamedTuple):
    name: str
    kind: str  # `cpu` or `cuda`.
    auto_precision: str
    device_count: int = 1


class NetworkProfile(NamedTuple):
    forward_flops: float
    model_bytes: int
    activation_bytes: int  # Per image, in fp32.
    checkpointed_bytes: int  # The same with activation checkpointing.
    inference_batch_sizes: dict[str, int]  # By device kind.


class JobProfile(NamedTuple):
    """The work of a training job. Each pair holds passes through the backbone, and the FLOPs outside it."""

    step_work: tuple[float, float] = (0, 0)  # Per step and image of the batch.
    data_work: dict[str, tuple[float, float]] | None = None  # Outside the steps, per image of each data role.
    call_count: float = 0  # Forward and backward calls per step.
    trained_batch_count: float = 0  # Batches per step that pass through the backbone with weight gradients.
    weight_copy_count: float = 2


class Throughput(NamedTuple):
    flops_per_second: float
    call_seconds: float  # The part of a forward or backward call that does not grow with the batch.


# Assumed sustained TFLOP/s of one GPU on a convolutional network, by precision.
ASSUMED_GPUS = {
    Device("NVIDIA H100", "cuda", "bf16"): {"bf16": 120, "fp32": 25},
    Device("NVIDIA A100", "cuda", "bf16"): {"bf16": 60, "fp32": 10},
}


@dataclass(frozen=True)
class JobCost:
    spec: JobSpec
    network: NetworkProfile
    profile: JobProfile

    def count_work(self, device: Device) -> tuple[float, float]:
        """Return the FLOPs, and the number of forward and backward calls."""
        spec, profile, schedule = self.spec, self.profile, get_schedule(self.spec)
        work: list[tuple[float, float, float]]
        work = [(spec.data[role].count, *pair) for role, pair in (profile.data_work or {}).items()]
        pass_count = 0.0  # Of evaluations and of recomputed activations.
        if not spec.trains:
            attacks, limit = getattr(spec.config, "attacks", ()), getattr(spec.config, "limit", None)
            draw_count, model = getattr(spec.config, "target_draws", 0), spec.parents["model"]
            pass_count = sum(_count_passes(model, split, limit, attacks, draw_count) for split in spec.data.values())
        if schedule and spec.monitor:
            attacks = (CURVE_ATTACK,) if _is_defended(spec) else ()
            point_passes = _count_passes(spec, spec.monitor.data, spec.monitor.images, attacks, 0)
            pass_count = min(CURVE_POINT_COUNT, schedule.steps) * point_passes
        call_count: float = math.ceil(pass_count / self.network.inference_batch_sizes[device.kind])
        if schedule:
            work.append((image_count := schedule.steps * schedule.batch_size, *profile.step_work))
            pass_count += image_count * profile.trained_batch_count * schedule.compute.checkpoint_activations
            call_count += schedule.steps * profile.call_count
        work.append((pass_count, 1, 0))
        return sum(count * (passes * self.network.forward_flops + other) for count, passes, other in work), call_count

    def estimate_memory_bytes(self, device: Device) -> float:
        network, schedule = self.network, get_schedule(self.spec)
        activation_bytes: float = network.inference_batch_sizes[device.kind] * network.activation_bytes
        if schedule:
            is_checkpointed = schedule.compute.checkpoint_activations
            image_bytes = network.checkpointed_bytes if is_checkpointed else network.activation_bytes
            # An attack keeps all activations of one batch.
            image_bytes = max(math.ceil(self.profile.trained_batch_count * image_bytes), network.activation_bytes)
            activation_bytes = schedule.batch_size * image_bytes / (1 + (get_precision(self.spec, device) == "bf16"))
        weight_bytes = self.profile.weight_copy_count * network.model_bytes
        return _BASE_MEMORY_BYTES + weight_bytes + _ACTIVATION_FACTOR * activation_bytes


def get_schedule(spec: JobSpec) -> Schedule | None:
    return getattr(spec.config, "schedule", None)


def get_precision(spec: JobSpec, device: Device) -> str:
    precision = schedule.compute.precision if (schedule := get_schedule(spec)) else "auto"
    return device.auto_precision if precision == "auto" else precision


def count_steps(jobs: list[Job]) -> int:
    return sum(schedule.steps for job in jobs if (schedule := get_schedule(job.spec)))


def estimate_disk_bytes(costs: dict[Job, JobCost], data_paths: DataPaths) -> int:
    """Return the size of the models, and of the images that are not prepared yet."""
    unprepared = {
        data_paths.get_prepared_directory(split.domain, split.size): split
        for job in costs
        for split in job.spec.data.values()
        if not data_paths.is_prepared(split.domain, split.size)
    }
    pixel_count = sum(s.domain.count("all") * s.domain.stored_side(s.size) ** 2 for s in unprepared.values())
    return 3 * pixel_count + sum(cost.network.model_bytes for job, cost in costs.items() if job.spec.trains)


def estimate_seconds(
    costs: dict[Job, JobCost], device: Device, get_throughput: Callable[[Job], Throughput | None], concurrency: int = 1
) -> float | None:
    """Return the time with `concurrency` jobs at once, or None if a throughput is missing. Parents come first."""
    total_seconds = 0.0
    earliest_end: dict[Job, float] = {}  # With unlimited concurrency.
    for job, cost in costs.items():
        if (throughput := get_throughput(job)) is None:
            return None
        flops, call_count = cost.count_work(device)
        seconds = _JOB_OVERHEAD_SECONDS + flops / throughput.flops_per_second + call_count * throughput.call_seconds
        earliest_end[job] = seconds + max((earliest_end.get(parent, 0) for parent in job.parents.values()), default=0)
        total_seconds += seconds
    return max([total_seconds / concurrency, *earliest_end.values()])


def _count_passes(model: JobSpec, split: SplitSpec, limit: int | None, attacks: tuple[str, ...], draws: int) -> float:
    """Return the passes of an evaluation. They depend on how many images survive, which has to be assumed."""
    image_count, class_count = min(limit or split.count, split.count), len(split.domain.classes)
    # Input gradients per iteration, for an image that survives. Square has only forward passes.
    gradient_counts = {
        "apgd": min(class_count, 10),
        "fab": 3 if draws else class_count,
        "square": 0.5,
        "autoattack": 4 * min(class_count, 10) + 32,
    }
    components = [parse_attack(part) for attack in attacks for part in attack.split("+")]
    gradient_count = max(1, draws) * sum(count * gradient_counts.get(family, 1) for family, count in components)
    robust_fraction = _ROBUST_PHOTO_FRACTION if split.domain.is_photos else _ROBUST_DIGIT_FRACTION
    return image_count * (1 + 2 * gradient_count * (robust_fraction if _is_defended(model) else _UNDEFENDED_FRACTION))


def _is_defended(spec: JobSpec) -> bool:
    return getattr(spec.config, "attack", None) is not None


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{math.ceil(byte_count / 1e6)} MB"
