"""Detect model behaviour that invalidates an attack's result, such as gradient masking (Athalye et al., ICML 2018)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.attacks import pgd
from robustcore.attacks.norms import BALLS
from robustcore.config import Threat
from robustcore.errors import format_count
from robustcore.evaluation.evaluator import Evaluator

_MAX_PROBED_IMAGES = 64
_MAX_AFFECTED_FRACTION = 0.1  # A symptom is reported if it affects a larger fraction of the probed images.
_MAX_ACCURACY_GAP = 10  # In percentage points, between PGD and a stronger attack.
_LOGIT_TOLERANCE = 1e-3  # Relative to the largest logit. Rounding errors of fp32 are smaller.
_UNBOUNDED_THREAT = Threat.model_construct(eps=1.0, step_size=0.05)
_UNBOUNDED_ATTACK = "pgd-100"


@torch.no_grad()
def check_logits(model: pgd.Model, images: Tensor) -> list[str]:
    """Return a warning if the logits of an image are NaN, or are not a function of that image alone."""
    logits = model(images)
    if logits.isnan().any():
        return ["The model returns NaN logits for clean images. Each such image counts as misclassified."]
    tolerance = _LOGIT_TOLERANCE * logits.abs().max()
    if any((model(images) - logits).abs().max() > tolerance for _ in range(2)):
        return [
            "The model is stochastic: it returns different logits for the same images. The attacks assume a "
            "deterministic model and do not average gradients (EOT), so the robust accuracies are not reliable."
        ]
    if (torch.cat([model(image[None]) for image in images]) - logits).abs().max() > tolerance:
        return [
            "The logits of an image depend on the other images in its batch, so the accuracies change with "
            "--batch-size. A common cause is BatchNorm without running statistics."
        ]
    return []


def check_gradients(evaluator: Evaluator, correct_mask: Tensor, threat: Threat) -> tuple[list[str], bool]:
    """Return warnings from a sample of the correctly classified images, and whether gradient attacks fail on it."""
    probe_mask = torch.zeros_like(correct_mask)
    indices = correct_mask.nonzero()[:, 0]
    probe_mask[indices[:: max(1, len(indices) // _MAX_PROBED_IMAGES)][:_MAX_PROBED_IMAGES]] = True
    if not (probe_count := int(probe_mask.sum())):
        return [], False
    zero_count = saturated_count = non_finite_count = 0
    for _, images, labels in evaluator.iterate_batches(probe_mask):
        # Singularities such as sqrt(0) often lie at the pixel values 0 and 1, which the attack reaches by clipping.
        shift = threat.eps / BALLS[threat.norm].compute_norm(torch.ones_like(images[:1]))
        gradients = [
            _compute_gradient(evaluator.model, (images + offset).clamp(0, 1), labels, _compute_linear_loss)
            for offset in (0, -shift, shift)
        ]
        non_finite_count += int((~torch.cat(gradients, dim=1).isfinite()).any(dim=1).sum())
        zero_count += int((gradients[0] == 0).all(dim=1).sum())
        loss_gradient = _compute_gradient(evaluator.model, images, labels, F.cross_entropy)
        saturated_count += int((loss_gradient == 0).all(dim=1).sum())
    unbroken_count = int(evaluator.find_robust(_UNBOUNDED_ATTACK, _UNBOUNDED_THREAT, probe_mask).sum())

    threshold, total = _MAX_AFFECTED_FRACTION * probe_count, format_count(probe_count, "image")
    warnings = []
    if non_finite_count:
        warnings.append(f"Gradient masking: the gradient has NaN or infinite entries on {non_finite_count} of {total}.")
    if zero_count > threshold:
        warnings.append(f"Gradient masking: the gradient is zero on {zero_count} of {total}.")
    elif saturated_count > threshold:
        warnings.append(
            f"Vanishing gradients: the softmax is saturated on {saturated_count} of {total}. Attacks on the plain "
            "cross-entropy (APGD-CE, other libraries' PGD) fail there, and pgd-N is equivalent to cw-N."
        )
    if unbroken_count > threshold:
        warnings.append(f"Gradient masking: {_UNBOUNDED_ATTACK} at eps=1 fails on {unbroken_count} of {total}.")
    return warnings, non_finite_count > 0 or max(zero_count, unbroken_count) > threshold


def compare_attacks(accuracies: dict[str, float]) -> list[str]:
    """Return a warning for each attack whose robust accuracy is far below that of PGD."""
    return [
        f"Gradient masking: {strong} leaves {accuracies[strong]:.1f}%, far below the {accuracy:.1f}% of {weak}."
        for weak, accuracy in accuracies.items()
        for strong in ("apgd", "square", "autoattack")
        if weak.startswith("pgd") and accuracies.get(strong, accuracy) < accuracy - _MAX_ACCURACY_GAP
    ]


def _compute_linear_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean logit minus the label's, whose gradient does not saturate."""
    return F.nll_loss(logits - logits.mean(dim=1, keepdim=True), labels)


def _compute_gradient(
    model: pgd.Model, images: Tensor, labels: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Return the [N, C * H * W] gradient of the loss with respect to the images."""
    images = images.detach().requires_grad_()
    return torch.autograd.grad(loss(model(images), labels), images)[0].flatten(1)
