"""Label-free diagnostics of a model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.config import EvaluationConfig
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.evaluation.evaluator import evaluate_model
from robustcore.models.classifier import Classifier
from robustcore.models.composite import ClipEnsemble
from robustcore.models.frozen import FrozenView
from robustcore.training.method import RunContext


def compute_predictions(
    config: EvaluationConfig,
    run: RunContext,
    model: Classifier,
    data: ImageDataset,
    unadapted: Classifier | None = None,
) -> dict[str, Any]:
    """Return the columns of `describe_predictions` for a fixed sample, and each image's row in the domain.

    `unadapted` must differ from `model` in its head alone. Its result, under that key, is from the same features.
    """
    data = data.sample(config.limit)
    features, logits = FrozenView(model.to(run.device)).embed_all(data)
    clip_dim = model.backbone.clip.output_dim if isinstance(model.backbone, ClipEnsemble) else 0

    def describe_model(head: nn.Linear, logits: Tensor) -> dict[str, Any]:
        return {"rows": data.rows.tolist()} | describe_predictions(features, logits, head.weight, clip_dim)

    result = describe_model(model.head, logits)
    if unadapted:
        result["unadapted"] = describe_model(head := unadapted.head.to(run.device), head(features))
    return result


def describe_predictions(features: Tensor, logits: Tensor, head_weight: Tensor, clip_dim: int) -> dict[str, Any]:
    """Return each image's prediction, confidence and logit margin.

    If the last `clip_dim` features are CLIP's, also return each encoder's own predictions, and the cosine of the
    features with the predicted class's weights minus the mean of all classes' weights.
    """
    predictions = logits.argmax(dim=1)
    columns = {
        "predictions": predictions,
        "confidences": logits.softmax(dim=1).amax(dim=1).nan_to_num(),
        "margins": logits.topk(2).values.diff()[:, 0].neg().nan_to_num(),
    }
    if clip_dim:
        centred, parts = head_weight - head_weight.mean(dim=0), (slice(-clip_dim), slice(-clip_dim, None))
        columns["similarities"] = F.cosine_similarity(features, centred[predictions]).nan_to_num()
        columns["encoder_predictions"] = torch.stack(
            [(features[:, part] @ F.normalize(head_weight[:, part]).T).argmax(dim=1) for part in parts]
        )
    return {name: column.tolist() for name, column in columns.items()}


def measure_stability(
    config: EvaluationConfig, run: RunContext, model: Classifier, data: ImageDataset
) -> dict[str, Any]:
    """Return the robust accuracy with the model's predictions as labels, an upper bound on the true one."""
    data = data.sample(config.limit)
    self_labelled = LabelledDataset(
        data, FrozenView(model.to(run.device)).predict_all(data), model.architecture.classes
    )
    result = evaluate_model(config, run, model, self_labelled)
    return {"n": result["n"], "stable": {name: result["scores"][name]["accuracy"] for name in config.attacks}}
