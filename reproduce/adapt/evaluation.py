"""Compute the clean, robust and certified accuracy of a model on labelled images, as the JSON of `evaluate`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from reproduce.adapt import evaluation_inputs, verdict_file
from reproduce.adapt.class_names import parse_class_names
from reproduce.settings.schema import parse_pixel_distance
from robustcore.attacks import pgd
from robustcore.config import NORM_NAMES, Threat, parse_attack
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError, format_count, make_unknown_name_error
from robustcore.evaluation import certificates, masking
from robustcore.evaluation.evaluator import Evaluator, draw_targets
from robustcore.evaluation.intervals import compute_wilson_interval
from robustcore.runtime import devices, distributed
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.runtime.terminal import log_message
from robustcore.training.method import RunContext

_DEFAULT_ATTACKS = ("pgd-20", "apgd")
_NO_ATTACK = "none"
_DEFAULT_STEP_RATIO = 0.25  # step_size / eps, for a model that stores no threat in the selected norm.
_SEED = 0


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `reproduce evaluate`, which are also the keywords of `api.evaluate`."""

    attacks: Sequence[str] | None = None
    eps: float | str | None = None
    step_size: float | str | None = None
    targeted: bool = False
    curve: str | None = None  # Comma-separated epsilons.
    limit: int | None = None
    size: int | None = None
    batch_size: int | None = None
    classes: Any = None  # Any value that parse_class_names accepts.
    norm: str | None = None
    certify: bool = False
    per_image: Path | None = None

    def __post_init__(self) -> None:
        if self.norm not in (None, *NORM_NAMES):
            raise make_unknown_name_error("norm", str(self.norm), NORM_NAMES)
        if _NO_ATTACK in (self.attacks or ()) and (self.get_attack_names() or self.targeted or self.curve):
            raise UserError("--attack none cannot be combined with another --attack, --targeted or --curve.")
        for name in self.get_attack_names():
            if parse_attack(name)[0] not in (*pgd.GRADIENT_ATTACKS, "fab") and self.targeted:
                raise UserError(f"{name} takes no assigned targets. With --targeted, use pgd-N, bim-N, cw-N or fab-N.")

    def get_attack_names(self) -> list[str]:
        names = dict.fromkeys(self.attacks or _DEFAULT_ATTACKS[: 1 if self.targeted else None])
        return [name for name in names if name != _NO_ATTACK]


def compute_evaluation(
    model: str | nn.Module, images: str, options: EvaluationOptions, data_paths: DataPaths, device_name: str
) -> dict[str, Any]:
    """Evaluate `model`, independently of the process's torch state. What the model prints goes to standard error."""
    classes = None if options.classes is None else parse_class_names(options.classes)
    attack_names = options.get_attack_names()
    if evaluation_inputs.is_onnx_path(model):
        _check_onnx_options(options, device_name)
        attack_names, device_name = [], "cpu"
    if options.per_image:
        verdict_file.check_verdict_path(options.per_image)
    device = devices.choose_device(device_name)
    with (
        isolate_torch_state(device),
        redirect_stdout(sys.stderr),
        evaluation_inputs.import_model(model) as imported_model,
        TemporaryDirectory() as temporary_directory,
    ):
        # A seed makes the scores of a stochastic model repeatable.
        torch.default_generator.manual_seed(_SEED)
        if device.type == "cuda":
            torch.cuda.manual_seed(_SEED)
        spec = evaluation_inputs.open_model(imported_model, device, classes)
        threat, curve = _choose_threats(options, spec.threat) if attack_names or options.certify else (None, [])
        data = evaluation_inputs.open_data(
            images, spec, options.size, options.limit, data_paths, Path(temporary_directory)
        )
        log_message(
            f"Device: {device} ({devices.describe_device(device)}). "
            f"{format_count(len(data), 'image')} of {data.images.size} x {data.images.size} pixels."
        )
        prepared_model, warnings = evaluation_inputs.prepare_model(spec, data, threat)
        evaluator = Evaluator(prepared_model, data, RunContext(_SEED, device), options.batch_size)
        masks, certified_masks, curve_points = {"clean": evaluator.find_correct()}, {}, []
        if threat and options.certify:  # Before the attacks, so that an unsupported layer is reported at once.
            certified_masks["certified"] = certificates.certify_images(evaluator, threat.eps)
        if threat and attack_names:
            attack_names, gradient_warnings = _check_masking(evaluator, masks["clean"], threat, attack_names)
            warnings += gradient_warnings
            run_attack = partial(_run_attack, evaluator, options.targeted)
            masks |= {name: run_attack(name, threat, masks["clean"]) for name in attack_names}
            masks["worst_case"] = torch.stack(list(masks.values())).all(dim=0)
            for point, mask in zip(curve, _run_curve(run_attack, attack_names, curve, threat, masks), strict=True):
                curve_points.append({"eps": point.eps, "robust": evaluator.compute_scores(mask)["accuracy"]})
        masks |= certified_masks
        if options.per_image and distributed.get_rank() == 0:
            verdict_file.write_verdicts(options.per_image, data, evaluator.predict(), masks)
        scores = {name: evaluator.compute_scores(mask) for name, mask in masks.items()}
    accuracies = {name: score["accuracy"] for name, score in scores.items()}
    robust = {name: accuracies[name] for name in attack_names}
    return {
        "n": len(data),
        "classes": list(data.classes),
        **(dict(threat) if threat else dict.fromkeys(Threat.model_fields)),
        "targeted": options.targeted,
        "clean": accuracies["clean"],
        "class_mean": scores["clean"]["class_mean"],
        "robust": robust,
        "worst_case": accuracies.get("worst_case"),
        "certified": accuracies.get("certified"),
        "class_means": {name: score["class_mean"] for name, score in scores.items()},
        "by_class": {name: score["by_class"] for name, score in scores.items()},
        "class_sizes": scores["clean"]["class_sizes"],
        "intervals": {name: compute_wilson_interval(accuracy, len(data)) for name, accuracy in accuracies.items()},
        "curve": curve_points,
        "warnings": masking.compare_attacks(robust) + warnings,
    }


def _check_onnx_options(options: EvaluationOptions, device_name: str) -> None:
    implies_attack = options.targeted or options.curve or options.eps is not None or options.norm or options.step_size
    if options.certify or (options.get_attack_names() and (options.attacks or implies_attack)):
        raise UserError(
            "An ONNX file has no gradients, so only its clean accuracy is evaluated. "
            "To attack or certify the model, give the model.safetensors from which it was exported."
        )
    if device_name not in ("auto", "cpu"):
        raise UserError(f"An ONNX file is evaluated on the CPU. Remove --device {device_name}.")


def _choose_threats(options: EvaluationOptions, stored: Threat | None) -> tuple[Threat, list[Threat]]:
    """Return the threat of the evaluation, and those of `--curve` by rising epsilon. `stored` is the model's."""
    norm: Any = options.norm or (stored.norm if stored else "linf")
    if options.certify and norm != "linf":
        raise UserError(f"--certify uses interval bounds, which need --norm linf, not {norm}.")
    stored = stored if stored and stored.norm == norm else None
    if (eps := parse_pixel_distance(options.eps, "--eps", norm)) is None:
        if stored is None:
            example = "8/255" if norm == "linf" else "0.5"
            raise UserError(f"The model stores no training epsilon for {norm}. Pass --eps, such as --eps {example}.")
        eps = stored.eps
    step_ratio = stored.step_size / stored.eps if stored and stored.eps else _DEFAULT_STEP_RATIO
    if (step_size := parse_pixel_distance(options.step_size, "--step-size", norm)) is not None and eps:
        step_ratio = step_size / eps
    if not step_ratio:
        raise UserError("--step-size must be greater than 0.")
    curve_texts = options.curve.split(",") if options.curve else []
    radii = [eps, *sorted({parse_pixel_distance(text, "--curve", norm) or 0.0 for text in curve_texts})]
    threat, *curve = (Threat.model_construct(norm=norm, eps=radius, step_size=step_ratio * radius) for radius in radii)
    return threat, curve


def _check_masking(
    evaluator: Evaluator, correct_mask: Tensor, threat: Threat, attack_names: list[str]
) -> tuple[list[str], list[str]]:
    """Return the attacks to run, which include Square if the gradients are masked, and the warnings."""
    warnings, is_masked = masking.check_gradients(evaluator, correct_mask, threat)
    if is_masked and not {"square", "autoattack"} & set(attack_names):
        warnings.append("The gradient-free attack square was added. Report the worst case.")
        return [*attack_names, "square"], warnings
    return attack_names, warnings


def _run_attack(evaluator: Evaluator, is_targeted: bool, name: str, threat: Threat, mask: Tensor) -> Tensor:
    log_message(f"Running {name} at {threat.norm} epsilon {threat.eps:.4g} on {format_count(int(mask.sum()), 'image')}")
    targets = draw_targets(len(evaluator.data.classes), _SEED, 0).to(evaluator.run.device)
    return evaluator.find_robust(name, threat, mask, targets if is_targeted and name != "square" else None)


def _run_curve(
    run_attack: Callable[[str, Threat, Tensor], Tensor],
    attack_names: list[str],
    curve: list[Threat],
    threat: Threat,
    masks: dict[str, Tensor],
) -> list[Tensor]:
    """Return the worst-case mask at each point of `curve`. `masks` holds the results for `threat`."""
    curve_masks, mask = [], masks["clean"]
    for point in curve:  # An adversarial example within one radius is also within every larger radius.
        mask = mask & masks["worst_case"] if point.eps >= threat.eps else mask
        for name in attack_names if point.eps != threat.eps else []:
            mask = run_attack(name, point, mask)
        curve_masks.append(mask)
    return curve_masks
