"""The model that an attack searches on: the fastest one whose gradients agree with the fp32 model's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from robustcore.attacks import objectives, pgd
from robustcore.attacks.norms import BALLS
from robustcore.attacks.pgd import Model
from robustcore.config import Norm
from robustcore.models.frozen import FrozenView
from robustcore.models.graphed import GraphedModel
from robustcore.runtime import devices
from robustcore.runtime.isolation import set_tf32

# To first order, a step along the approximate gradient must gain this fraction of what an fp32 step gains.
_MIN_GRADIENT_GAIN = 0.98
_FP16_GRADIENT_SCALE = 256  # Keeps input gradients within fp16's range in both directions.


@dataclass(frozen=True)
class SearchModel:
    model: Model
    precision: str  # fp32, tf32, fp16 or bf16
    margin_error: float = 0  # The largest measured difference between its margins and the fp32 model's.


def build_exact_search(model: Model) -> SearchModel:
    if isinstance(model, FrozenView):
        return SearchModel(_build_fused_model(model, torch.float32), "fp32")
    return SearchModel(_replace_nan_gradients(model), "fp32")


def build_fast_search(model: Model, images: Tensor, labels: Tensor, norm: Norm = "linf") -> SearchModel | None:
    """Return the first low-precision form of `model` that agrees with it on these images, or None."""

    def differentiate(model: Model) -> tuple[Tensor, Tensor]:
        objective = pgd.bind_labels(objectives.differentiate_log_odds, labels)
        logits, gradient = pgd.compute_input_gradient(model, images, objective)
        return objectives.compute_margin(logits, objectives.encode_one_hot(labels, logits.shape[1])), gradient

    differentiate_exactly = cache(lambda: differentiate(model))
    for candidate, precision in _iterate_candidates(model, images.device):
        exact_margins, exact_gradient = differentiate_exactly()
        with set_tf32(precision == "tf32"):
            margins, gradient = differentiate(candidate)
        # The first-order increase of the objective along each gradient's steepest direction in this norm.
        gain, best_gain = (
            (BALLS[norm].compute_direction(each.clone()) * exact_gradient).sum(dim=(1, 2, 3))
            for each in (gradient, exact_gradient)
        )
        if (gain / best_gain).mean() >= _MIN_GRADIENT_GAIN:
            return SearchModel(candidate, precision, float((margins - exact_margins).abs().max()))
    return None


def _iterate_candidates(model: Model, device: torch.device) -> Iterator[tuple[Model, str]]:
    if device.type == "cuda":
        if isinstance(model, FrozenView):
            yield _build_fused_model(model, torch.float16), "fp16"
        yield build_exact_search(model).model, "tf32"
    elif isinstance(model, FrozenView) and devices.get_training_dtype("auto", device) == torch.bfloat16:
        yield _build_fused_model(model, torch.bfloat16), "bf16"


def _build_fused_model(view: FrozenView, dtype: torch.dtype) -> Model:
    fused = FrozenView(view.source, dtype, fused=True)
    if view.device.type != "cuda":
        return fused
    return GraphedModel(_replace_nan_gradients(_scale_gradients(fused)) if dtype == torch.float16 else fused)


def _scale_gradients(model: Model) -> Model:
    """Normalise each image's output gradient before the backward pass, and undo that afterwards."""

    def run_model(images: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and images.requires_grad):
            return model(images)
        scales: list[Tensor] = []

        def normalize_gradient(gradient: Tensor) -> Tensor:
            scales.append(gradient.abs().amax(dim=1, keepdim=True).div_(_FP16_GRADIENT_SCALE).clamp_min_(1e-37))
            return gradient / scales[-1]

        images = images.view_as(images)
        images.register_hook(lambda gradient: gradient * scales.pop().view(-1, 1, 1, 1))
        logits = model(images)
        logits.register_hook(normalize_gradient)
        return logits

    return run_model


def _replace_nan_gradients(model: Model) -> Model:
    """Move a pixel whose gradient is NaN towards 0.5: singularities such as sqrt(0) lie at the ends of [0, 1]."""

    def run_model(images: Tensor) -> Tensor:
        if torch.is_grad_enabled() and images.requires_grad:
            pixels, images = images.detach(), images.view_as(images)
            images.register_hook(lambda gradient: torch.where(gradient.isnan(), 1e-20 * (0.5 - pixels), gradient))
        return model(images)

    return run_model
