"""Counting the work of a job's own code and timing its network, on random pixels and random weights.

A large backbone is replaced by a small proxy, whose passes are counted. The backbone itself is profiled only once.
"""

import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from reproduce.jobs.estimate import GRAPH_CALL_SECONDS, Device, JobProfile, NetworkProfile, Throughput, get_schedule
from reproduce.jobs.plan import Job
from reproduce.jobs.runner import import_entry_point
from robustcore.attacks.pgd import compute_input_gradient
from robustcore.config import Head, Network
from robustcore.data.images import ImageDataset, LabelledDataset, get_inference_batch_size
from robustcore.jobs import JobSpec
from robustcore.models.backbones import SMALL_NETWORKS, create_backbone
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.models.frozen import FrozenView
from robustcore.models.fused import FusedConvolution
from robustcore.runtime import devices, randomness
from robustcore.runtime.isolation import isolate_torch_state, override_attributes
from robustcore.training.method import Method, RunContext
from robustcore.training.step import StepRunner

_CPU = torch.device("cpu")
_PROXY = Network(backbone="lenet", weights="none", size=16)
_BATCH_SIZE, _IMAGE_COUNT = 4, 16  # Of a counted step, and of each random data set.
_PHASE_SAMPLE_SIZE = 500  # The number of steps from which the frequency of each phase is estimated.
_MAX_SCANNED_EPOCHS = 300  # For calls of `before_step` that run a network. Later epochs are extrapolated.
_FIRST_CLASS_LOGIT = 12  # Random models predict class 0 confidently, so their pseudo-labels pass any threshold.
_TIMED_PIXEL_COUNTS = {"cpu": 2 * 224**2, "cuda": 64 * 224**2}
_MIN_TIMED_SECONDS = 0.05


class _WorkCounter(TorchDispatchMode):
    """Counts with FlopCounterMode's formulas. That class's module hooks reject the `autograd.grad` of an attack.

    Passes are counted at the last convolution of `backbone`, if that is a small network.
    """

    def __init__(self, backbone: str = "") -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.read_counts: Counter[str] = Counter()  # Images read, by data role.
        in_channels, out_channels, kernel_size, *_ = SMALL_NETWORKS.get(backbone, [(0, 0, 0)])[-1]
        self.weight_shape = (out_channels, in_channels, kernel_size, kernel_size)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        output, packet = operator(*arguments, **keywords or {}), operator.overloadpacket
        if packet in flop_registry:
            self.counts["flops"] += flop_registry[packet](*arguments, **keywords or {}, out_val=output)
        if packet is torch.ops.aten.convolution and arguments[1].shape == self.weight_shape:
            self.counts.update(calls=1, passes=len(output))
        if packet is torch.ops.aten.convolution_backward and arguments[2].shape == self.weight_shape:
            image_count, (for_input, for_weight, _) = len(arguments[0]), arguments[-1]
            self.counts.update(calls=1, passes=image_count * (for_input + for_weight), trained=image_count * for_weight)
        return output

    def measure(self, function: Callable[..., Any], *arguments: Any) -> Counter[str]:
        """Call the function, and return only its counts."""
        self.counts = Counter()
        with self:
            function(*arguments)
        return self.counts


class _RandomPixels:
    def __init__(self, role: str, side: int, counter: _WorkCounter) -> None:
        self.role, self.counter, self.shape = role, counter, (_IMAGE_COUNT, side, side, 3)
        self.array = np.random.default_rng(0).integers(0, 256, self.shape, dtype=np.uint8)

    def __getitem__(self, rows: NDArray[np.int64], /) -> NDArray[np.uint8]:
        if not self.counter.read_counts:  # The work before the first read does not grow with the data set.
            self.counter.counts.clear()
        self.counter.read_counts[self.role] += len(rows)
        return self.array[rows]


class _ForwardPassStarted(Exception):
    pass


def describe_device(name: str) -> Device | None:
    """Return the first device that `--device` selects, or None if it names a GPU and this machine has none."""
    if name.startswith("cuda") and not torch.cuda.is_available():
        return None
    names = devices.list_device_names(name)
    device = devices.choose_device(names[0])
    precision = "bf16" if devices.get_training_dtype("auto", device) == torch.bfloat16 else "fp32"
    return Device(devices.describe_device(device), device.type, precision, len(names))


def profile_network(network: Network) -> NetworkProfile:
    with isolate_torch_state(_CPU):
        backbone = create_backbone(network.backbone, "none", network.size).eval()
        image = torch.zeros(1, 3, network.size, network.size, requires_grad=True)
        with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused attention has no FLOP formula.
            flops = _WorkCounter().measure(backbone, image)["flops"]
        activation_bytes = _measure_saved_bytes(backbone, image)
        with suppress(AttributeError, AssertionError):  # The training job reports a backbone that lacks it.
            backbone.set_grad_checkpointing(True)  # type: ignore[operator]
        checkpointed_bytes = _measure_saved_bytes(backbone, image)
    model_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    batch_sizes = {kind: get_inference_batch_size(network.size, torch.device(kind)) for kind in ("cpu", "cuda")}
    return NetworkProfile(flops, model_bytes, activation_bytes, checkpointed_bytes, batch_sizes)


def _measure_saved_bytes(backbone: nn.Module, image: Tensor) -> int:
    """Return the size of the activations that a forward pass saves for the backward pass."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in backbone.state_dict().values()}
    storages = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.append(x.untyped_storage()), lambda x: x):
        backbone(image)
    return sum({item.data_ptr(): item.nbytes() for item in storages if item.data_ptr() not in weights}.values())


def time_network(network: Network, forward_flops: float, precision: str, device_name: str) -> Throughput:
    """Time an input gradient, which is two passes, at a large batch and at one image."""
    with isolate_torch_state(device := devices.choose_device(device_name)):
        model = _build_random_model(network, "linear", ("a", "b")).to(device)
        view = FrozenView(model, devices.get_training_dtype(precision, device))

        def time_pass(image_count: int) -> float:
            images = torch.rand(image_count, network.size, network.size, 3, device=device).permute(0, 3, 1, 2)
            durations: list[float] = []
            while len(durations) < 2 or sum(durations[1:]) < _MIN_TIMED_SECONDS:
                start_time, start_cpu_time = time.perf_counter(), time.process_time()
                compute_input_gradient(view, images, torch.ones_like)[1].sum().item()  # Waits for the device.
                # The result is cached, so it should not include the time of other programs on a busy CPU.
                cpu_seconds = time.process_time() - start_cpu_time if device.type == "cpu" else float("inf")
                durations.append(min(time.perf_counter() - start_time, cpu_seconds))
            return min(durations) / 2

        batch_size = max(2, _TIMED_PIXEL_COUNTS[device.type] // network.size**2)
        call_seconds = GRAPH_CALL_SECONDS if device.type == "cuda" else time_pass(1) if batch_size > 16 else 0
        return Throughput(forward_flops * batch_size / time_pass(batch_size), call_seconds)


def profile_job(job: Job) -> JobProfile | str:
    """Return the counts of a training job, or the error with which it fails on random data."""
    network = job.spec.network
    # The fused view calls oneDNN directly, and those operators have no FLOP formulas.
    with isolate_torch_state(_CPU), override_attributes(FusedConvolution, supports=lambda layer: False):
        randomness.reseed(_CPU, 0, "calibration")
        if network.backbone not in SMALL_NETWORKS:
            with suppress(Exception):  # A method may depend on the layers of its backbone.
                return _count_job(job, _PROXY)
        try:
            return _count_job(job, network.copy_with(weights="none"))
        except Exception as error:
            return f"{type(error).__name__}: {error}".partition("\n")[0]


def _count_job(job: Job, network: Network) -> JobProfile:
    spec, config, counter = job.spec, job.spec.config, _WorkCounter(network.backbone)
    if hasattr(config, "network"):
        config = config.copy_with(network=network)
    if schedule := get_schedule(spec):
        compute = schedule.compute.copy_with(precision="fp32", checkpoint_activations=False)
        config = config.copy_with(schedule=schedule.copy_with(batch_size=_BATCH_SIZE, compute=compute))
    inputs: dict[str, Any] = {}  # Only two classes occur, so that a class-balanced batch has the requested size.
    for role, split in spec.data.items():
        rows, classes = torch.arange(_IMAGE_COUNT), split.domain.classes
        images = ImageDataset(_RandomPixels(role, split.domain.stored_side(network.size), counter), rows, network.size)
        inputs[role] = LabelledDataset(images, rows % 2, classes) if split.labelled else images
    inputs |= {role: _build_random_model(network, _get_head(parent), classes) for role, parent in spec.parents.items()}
    probe = _build_random_model(network, "linear", classes).backbone
    forward_flops = counter.measure(probe, torch.zeros(1, 3, network.size, network.size))["flops"]

    with import_entry_point(job) as entry_point:
        with counter:
            output = entry_point(config, RunContext(spec.seed, _CPU), **inputs)
        data_counts, step_counts, weight_copy_count = counter.counts, Counter[str](), 2.0
        read_counts = counter.read_counts
        if isinstance(output, Method):
            runner = StepRunner(output)
            data_counts = _count_before_step(output, counter, data_counts)
            read_counts = counter.read_counts.copy()
            step_counts = _count_mean_step(runner, counter)
            weights = sum(parameter.numel() for optimizer in runner.optimizers for parameter in optimizer.parameters)
            states = sum(tensor.numel() for optimizer in runner.optimizers for tensor in optimizer.list_state_tensors())
            # Each model, the frozen view, the gradients and the optimiser's state.
            weight_copy_count = (
                sum(isinstance(module, Classifier) for module in output.modules()) + 2 + states / weights
            )

    def scale_counts(counts: Counter[str], image_count: float) -> tuple[float, float]:
        return counts["passes"] / image_count, (counts["flops"] - counts["passes"] * forward_flops) / image_count

    return JobProfile(
        scale_counts(step_counts, _BATCH_SIZE),
        {role: scale_counts(data_counts, _IMAGE_COUNT * read_counts.total() / n) for role, n in (+read_counts).items()},
        step_counts["calls"],
        step_counts["trained"] / _BATCH_SIZE,
        weight_copy_count,
    )


def _count_before_step(method: Method, counter: _WorkCounter, setup_counts: Counter[str]) -> Counter[str]:
    """Return `setup_counts` plus the counts of all `before_step` calls, and disable further calls."""
    before_step, counts = method.before_step, setup_counts if counter.read_counts else Counter()
    counts += counter.measure(before_step, 0)
    earlier_reads = counter.read_counts.copy()
    scanned_count = min(method.schedule.steps, _MAX_SCANNED_EPOCHS * method.schedule.steps_per_epoch)
    if steps := _find_steps_with_passes(before_step, range(1, scanned_count)):
        call_count = len(steps) * method.schedule.steps / scanned_count
        counter.read_counts = Counter()
        counts += _multiply(counter.measure(before_step, steps[-1]), call_count)
        counter.read_counts = earlier_reads + _multiply(counter.read_counts, call_count)
    method.before_step = lambda step: None  # type: ignore[method-assign]
    return counts


def _count_mean_step(runner: StepRunner, counter: _WorkCounter) -> Counter[str]:
    """Run the median step of each phase, and weight its counts by the frequency of the phase."""
    steps = range(runner.method.schedule.steps)
    sample, phases = random.Random(0).sample(steps, min(len(steps), _PHASE_SAMPLE_SIZE)), defaultdict(list)
    for step in sample:
        phases[runner.method.get_phase(step)].append(step)
    counts = Counter[str]()
    for members in phases.values():
        counts += _multiply(counter.measure(runner.run, statistics.median_high(members)), len(members) / len(sample))
    return counts


def _find_steps_with_passes(before_step: Callable[[int], None], steps: range) -> list[int]:
    """Return the steps at which `before_step` runs a network. Each call is aborted at its first layer."""

    def abort_pass(module: nn.Module, inputs: Any) -> None:
        raise _ForwardPassStarted

    found = []
    with register_module_forward_pre_hook(abort_pass):
        for step in steps:
            try:
                before_step(step)
            except _ForwardPassStarted:
                found.append(step)
    return found


def _multiply(counts: Counter[str], factor: Any) -> Counter[str]:
    return Counter({name: count * factor for name, count in counts.items()})


def _get_head(spec: JobSpec) -> Head:
    return getattr(spec.find_initial_job().config, "head", "linear")


def _build_random_model(network: Network, head: Head, classes: tuple[str, ...]) -> Classifier:
    model = build_classifier(network.backbone, "none", head, classes, network.size, network.size)
    model.head.bias.data[0] = _FIRST_CLASS_LOGIT
    return model.eval()
