"""`later`: one training step of each later row on digits, at the `paper` profile's network, batch and attack."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from benchmarks import subjects
from benchmarks.comparison import BenchmarkComparison, EndRound, Options
from benchmarks.plain_later import PlainStep
from benchmarks.step import compare_losses
from robustcore.runtime import devices, randomness
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.training.method import Method, RunContext, Scalars
from robustcore.training.step import StepRunner

# `at-source` and `trades-source` take the steps of `at-pseudo` and `trades-pseudo` on other images.
ROWS = ("dann", "mdd", "at-pseudo", "trades-pseudo", "at-uda", "dart", "srouda", "tarot", "rat")
_CPU_ROUND_STEPS, _GPU_ROUND_STEPS = 4, 50


def iterate_comparisons(options: Options) -> Iterator[BenchmarkComparison]:
    step_count = _CPU_ROUND_STEPS if options.device == "cpu" else _GPU_ROUND_STEPS
    for row in ROWS:
        peer, ours = (partial(_run_rounds, row, is_plain, step_count, options) for is_plain in (True, False))
        yield BenchmarkComparison(peer, {row: ours}, compare_losses, step_count)


def build_method(row: str, assignments: list[str], options: Options, device: torch.device) -> Method:
    """Return the row's method on patches of photos, with untrained parents."""
    experiment = subjects.create_experiment("ucat", "paper", ["ucat.eps_warmup=0", *assignments], options)
    spec: Any = experiment.add_model("digits/M:U", row, seed=0).job.spec
    inputs: dict[str, Any] = {}
    for seed, (role, split) in enumerate(spec.data.items()):
        image_count, class_count = 2 * spec.config.schedule.batch_size, len(split.domain.classes)
        data = subjects.make_labelled_patches(image_count, split.size, split.size, class_count, device, seed)
        inputs[role] = data if split.labelled else data.images
    for role, parent in spec.parents.items():
        inputs[role] = subjects.make_untrained_model(parent.network, parent.find_initial_job().config.head, data).eval()
    return pkgutil.resolve_name(spec.stage.entry_point)(spec.config, RunContext(0, device), **inputs)


def build_step(method: Method, is_plain: bool) -> Callable[[int], Scalars]:
    if not is_plain:
        return StepRunner(method).run
    plain_step = PlainStep(method)

    def run_step(step: int) -> Scalars:
        randomness.reseed(method.device, method.seed, step)
        return plain_step.run(step)

    return run_step


def _run_rounds(row: str, is_plain: bool, step_count: int, options: Options, end_round: EndRound) -> None:
    device = devices.choose_device(options.device)
    torch.backends.cudnn.benchmark = is_plain
    with nullcontext() if is_plain else isolate_torch_state(device):
        run_step = build_step(build_method(row, ["compute.precision=fp32"] * is_plain, options, device), is_plain)
        for first_step in range(0, (options.rounds + 1) * step_count, step_count):
            window = [run_step(step) for step in range(first_step, first_step + step_count)]
            end_round({name: sum(scalars[name].item() for scalars in window) / step_count for name in window[0]})
