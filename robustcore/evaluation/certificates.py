"""Certified accuracy: the images for which interval bounds prove that no attack succeeds."""

from typing import Any

import torch
from torch import Tensor

from robustcore.attacks import bounds, objectives
from robustcore.errors import UserError
from robustcore.evaluation.evaluator import Evaluator
from robustcore.models.external import ExternalModel, extract_logits
from robustcore.models.frozen import FrozenView

_PROBABILITY_TOLERANCE = 1e-3
_MIN_RELATIVE_MARGIN = 1e-5  # Of the largest clean logit. It absorbs the fp32 rounding errors of the bounds.


@torch.no_grad()
def certify_images(evaluator: Evaluator, eps: float) -> Tensor:
    """Return the mask of the images that are classified correctly everywhere in their L-inf ball of radius `eps`."""
    model = evaluator.model

    def run_layers(images: Tensor) -> Any:
        """Call the module itself, without the attacks' wrappers."""
        if isinstance(model, ExternalModel):
            return extract_logits(model.module(model.convert_images(images)))
        return (model.copy if isinstance(model, FrozenView) else model)(images)

    def certify_batch(rows: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        if len(images) == 1:  # squeeze() in the module would remove the batch dimension.
            return certify_batch(rows, images.repeat(2, 1, 1, 1), labels.repeat(2))[:1]
        try:
            logits, worst_case = bounds.compute_worst_case_logits(run_layers, images, labels, eps)
        except (TypeError, AttributeError, IndexError) as error:  # Such as a softmax that is not the last layer.
            raise UserError(f"Interval bounds do not support this model: {error}") from error
        if not torch.allclose(logits.softmax(1), model(images).softmax(1), atol=_PROBABILITY_TOLERANCE):
            raise UserError(
                "Interval bounds do not reproduce the model's clean outputs. The model is stochastic, returns NaN, "
                "or contains TorchScript."
            )
        margins = objectives.compute_margin(worst_case, objectives.encode_one_hot(labels, logits.shape[1]))
        return margins < -_MIN_RELATIVE_MARGIN * logits.abs().amax(dim=1)

    return evaluator.run_pass(evaluator.full_mask, certify_batch, "certify")
