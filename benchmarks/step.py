"""`step`: one training step of each paper at its `paper` settings, through the product's own loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import plain, subjects
from benchmarks.comparison import BenchmarkComparison, EndRound, Options, Result
from robustcore.models.classifier import Classifier
from robustcore.runtime import devices, randomness
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.training import loop
from robustcore.training.method import RunContext
from sourcefree.adaptation import Adaptation
from sourcefree.config import AdaptationConfig
from ucat.config import TargetConfig
from ucat.target import TargetTraining

_LOG_ROWS = 50  # of a run; each ends a round
_TOLERANCE = 0.1  # of a loss term; attacks amplify rounding, and their random starts differ
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Case:
    paper: str
    task: str
    backbone: str
    size: int
    batch: int
    classes: int
    steps: int  # In one round.


CPU_CASES = {
    "resnet50": Case("ucat", "office31/A:W", "resnet50", 224, 16, 8, 1),
    "lenet": Case("ucat", "digits/M:U", "lenet", 28, 128, 8, 10),
    "sourcefree": Case("sourcefree", "office31/A:W", "resnet50", 224, 16, 8, 1),
    # Nothing was tuned for these two.
    "densenet121": Case("ucat", "office31/A:W", "densenet121", 96, 12, 6, 1),
    "vit": Case("ucat", "office31/A:W", "vit_tiny_patch16_224", 128, 12, 6, 1),
}
# The papers' batch sizes. The first round must be long enough to capture and verify the CUDA graph.
GPU_CASES = {
    "resnet50": replace(CPU_CASES["resnet50"], batch=93, classes=31, steps=3),
    "lenet": replace(CPU_CASES["lenet"], steps=50),
    "sourcefree": replace(CPU_CASES["sourcefree"], batch=64, steps=3),
    "vit": replace(CPU_CASES["vit"], size=224, batch=48, steps=3),
}


def iterate_comparisons(options: Options) -> Iterator[BenchmarkComparison]:
    is_cpu = options.device == "cpu"
    for name, case in (CPU_CASES if is_cpu else GPU_CASES).items():
        variants = {name: "compute.precision=auto"}
        if name == "resnet50" and is_cpu and devices.get_training_dtype("auto", torch.device("cpu")) != torch.float32:
            variants[f"{name}-fp32"] = "compute.precision=fp32"
        if name in ("resnet50", "lenet") and not is_cpu:
            variants[f"{name}-nondeterministic"] = "compute.deterministic=false"
        ours = {title: partial(_run_ours, case, setting, options) for title, setting in variants.items()}
        yield BenchmarkComparison(partial(_run_peer, case, options), dict(ours), compare_losses, case.steps)


def build_method(case: Case, setting: str, options: Options, device: torch.device) -> TargetTraining | Adaptation:
    budget = f"{{epochs: 1, steps_per_epoch: {case.steps * _LOG_ROWS}, batch_size: {case.batch}}}"
    assignments = [
        f"{case.paper}.network={{backbone: {case.backbone}, weights: none, size: {case.size}}}",
        *(f"ucat.target={budget}", f"sourcefree.robust_target={budget}", "ucat.switch_at=1"),
        setting,
    ]
    planned = subjects.create_experiment(case.paper, "paper", assignments, options)
    model = planned.add_model(case.task, "ucat-srdc" if case.paper == "ucat" else "both", seed=0)
    step, run, side = model.job.spec, RunContext(0, device), model.trial.target.stored_side(case.size)
    source, target = (
        subjects.make_labelled_patches(2 * case.batch, side, case.size, case.classes, device, seed) for seed in (0, 1)
    )
    start = subjects.make_untrained_model(step.network, "linear" if case.paper == "ucat" else "bottleneck", target)
    if isinstance(step.config, TargetConfig):
        return TargetTraining(step.config, run, start, source, target.images, source)
    assert isinstance(step.config, AdaptationConfig)
    return Adaptation(step.config, run, start, target.images, teacher=start)


@dataclass
class _RoundMonitor(loop.Monitor):
    end_round: EndRound

    def log(self, row: dict[str, float], model: Classifier) -> dict[str, float]:
        self.end_round(row)
        return {}


def _run_ours(case: Case, setting: str, options: Options, end_round: EndRound) -> None:
    device = devices.choose_device(options.device)
    with isolate_torch_state(device), TemporaryDirectory() as directory:
        loop.fit(
            build_method(case, setting, options, device), Path(directory, "checkpoint.pt"), _RoundMonitor(end_round)
        )


def _run_peer(case: Case, options: Options, end_round: EndRound) -> None:
    """Runs at torch's defaults, which allow TF32 convolutions, and with cuDNN's autotuning."""
    device = torch.device(options.device)
    torch.backends.cudnn.benchmark = True
    method = build_method(case, "compute.precision=fp32", options, device).to(device).train()
    method.before_step(0)
    compute_losses = plain.Ucat(method) if isinstance(method, TargetTraining) else plain.SourceFree(method)
    (optimizer,) = method.build_optimizers()
    window = []
    for step in range(method.schedule.steps):
        randomness.reseed(device, method.seed, step)
        optimizer.set_progress(step / method.schedule.steps)
        losses = {name: value for name, value in compute_losses(step).items() if name.startswith("loss/")}
        optimizer.minimize(torch.stack(list(losses.values())).sum())
        window.append({name: value.detach() for name, value in losses.items()})
        if len(window) == case.steps:
            end_round({name: sum(scalars[name].item() for scalars in window) / len(window) for name in window[0]})
            window.clear()


def compare_losses(ours: list[Result], peer: list[Result]) -> tuple[bool, str]:
    """Each loss term of the first round, which starts from the same weights and draws the same batches."""
    pairs = {name.removeprefix("loss/"): (ours[0][name], value) for name, value in peer[0].items()}
    agree = all(abs(a - b) <= _TOLERANCE * abs(b) + _NEGLIGIBLE for a, b in pairs.values())
    return agree, ", ".join(f"{name} {a:.3g} / {b:.3g}" for name, (a, b) in pairs.items() if b)
