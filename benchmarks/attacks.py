"""`evaluate` and `autoattack`: scoring a robust model, beside outside libraries on the plain model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import libraries, subjects
from benchmarks.comparison import BenchmarkComparison, EndRound, Options, Result
from reproduce.adapt import evaluation_inputs
from robustcore import load_model
from robustcore.config import Threat
from robustcore.data.images import LabelledDataset
from robustcore.data.paths import DataPaths
from robustcore.evaluation.evaluator import Evaluator
from robustcore.models.classifier import Classifier
from robustcore.runtime import devices
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.training.method import RunContext

_INPUT_SIZES = {"lenet": 28, "resnet18": 64, "resnet50": 224}
_NOISE_FRACTION = 0.01  # The fraction of images whose verdict may depend on the random start.


@dataclass(frozen=True)
class Case:
    attack: str
    network: str
    image_count: int  # Without --images, the 400 test images repeat to reach it.
    peer_uses_tf32: bool = True  # torch's default for convolutions on a GPU.


def iterate_pgd_comparisons(options: Options) -> Iterator[BenchmarkComparison]:
    is_cpu = options.device == "cpu"
    cases = {name: Case(name, "lenet", 400 if is_cpu else 10_000) for name in ("pgd-20", "pgd-100")}
    if not options.model and is_cpu:
        cases["pgd-20-resnet18"] = Case("pgd-20", "resnet18", 128)
    elif not options.model:
        cases["pgd-20-resnet50"] = Case("pgd-20", "resnet50", 512)
        cases["pgd-20-resnet50-peer-without-tf32"] = Case("pgd-20", "resnet50", 512, peer_uses_tf32=False)
    return (_build_comparison(name, case, options) for name, case in cases.items())


def iterate_autoattack_comparisons(options: Options) -> Iterator[BenchmarkComparison]:
    yield _build_comparison("autoattack", Case("autoattack", "lenet", 64 if options.device == "cpu" else 400), options)


def iterate_other_comparisons(options: Options) -> Iterator[BenchmarkComparison]:
    for attack, image_count in {"bim-40": 400, "cw-100": 400, "fab-100": 100, "apgd": 100, "square": 64}.items():
        yield _build_comparison(attack, Case(attack, "lenet", image_count), options)


def _build_comparison(name: str, case: Case, options: Options) -> BenchmarkComparison:
    compare = _compare_verdicts if case.attack == "autoattack" else _compare_counts
    peer, ours = partial(_run_peer, case, options), partial(_run_ours, case, options)
    return BenchmarkComparison(peer, {name: ours}, compare, prepare=partial(_prepare_model, case, options))


def _prepare_model(case: Case, options: Options) -> Path:
    """Return the user's model, or a model that is trained under attack on the embedded digits."""
    if options.model:
        return options.model
    network = f"ucat.network={{backbone: {case.network}, size: {_INPUT_SIZES[case.network]}}}"
    planned = subjects.create_experiment("ucat", "demo", [network, "ucat.eps_warmup=0.5"], options)
    path = subjects.get_model_path(planned.add_model("embedded/Hand:Print", "supervised", seed=0), planned)
    if not path.exists():
        subjects.execute_experiment(planned, options.device)
    return path


def _load_inputs(
    case: Case, options: Options, device: torch.device, directory: str
) -> tuple[Classifier, LabelledDataset, Threat]:
    path = _prepare_model(case, options)
    spec, data_paths = evaluation_inputs.open_model(path, device), DataPaths(options.workdir, options.data)
    image_count = options.limit or case.image_count
    name = options.images or "embedded:Print"
    data = evaluation_inputs.open_data(name, spec, None, image_count, data_paths, Path(directory))
    if spec.threat is None or spec.threat.norm != "linf":
        raise SystemExit(f"{path} was not trained under an L-inf attack.")
    return (
        load_model(path).to(device),
        data if options.images else data.select(torch.arange(image_count) % len(data)),
        spec.threat,
    )


def _run_ours(case: Case, options: Options, end_round: EndRound) -> None:
    """Each round includes building and checking the frozen views."""
    device, attack = devices.choose_device(options.device), "pgd-1"
    with isolate_torch_state(device), TemporaryDirectory() as directory:
        model, data, threat = _load_inputs(case, options, device, directory)
        while True:
            evaluator = Evaluator(model, data, RunContext(0, device))
            mask, search = (
                evaluator.find_robust(attack, threat, evaluator.find_correct()),
                evaluator.get_fast_search(threat.norm),
            )
            end_round({"robust": mask.tolist(), "precision": search.precision if search else "fp32"})
            attack = case.attack


def _run_peer(case: Case, options: Options, end_round: EndRound) -> None:
    device, attack = torch.device(options.device), "pgd-1"
    with TemporaryDirectory() as directory:
        model, data, threat = _load_inputs(case, options, device, directory)
        images, labels = data.images.batch(torch.arange(len(data)), device).contiguous(), data.labels.to(device)
    torch.backends.cudnn.allow_tf32 = case.peer_uses_tf32
    model.requires_grad_(False)
    while True:
        end_round({"robust": libraries.compute_robust_mask(model, images, labels, attack, threat).tolist()})
        attack = case.attack


def _compare_counts(ours: list[Result], peer: list[Result]) -> tuple[bool, str]:
    left, right = ours[-1]["robust"], peer[-1]["robust"]
    evidence = f"{sum(left)} / {sum(right)} of {len(left)} images robust, our search in {ours[-1]['precision']}"
    return sum(left) <= sum(right) + _NOISE_FRACTION * len(left), evidence


def _compare_verdicts(ours: list[Result], peer: list[Result]) -> tuple[bool, str]:
    different = sum(a != b for a, b in zip(ours[-1]["robust"], peer[-1]["robust"], strict=True))
    return different <= _NOISE_FRACTION * len(
        ours[-1]["robust"]
    ), f"{_compare_counts(ours, peer)[1]}, {different} verdicts differ"
