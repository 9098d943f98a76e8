"""Label-free scores of a model on target images, for choosing among the candidates of a search. Higher is better."""

from collections.abc import Callable
from typing import Any

import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score
from torch import Tensor

from robustcore.config import EvaluationConfig
from robustcore.data.images import ImageDataset, LabelledDataset, get_inference_batch_size
from robustcore.evaluation.evaluator import Evaluator
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import randomness
from robustcore.training.method import RunContext

_MIX_WEIGHT = 0.55  # Of the first image of a pair.


def compute_infomax(probabilities: Tensor) -> float:
    """Return the entropy of the mean row of the [N, K] `probabilities`, minus the mean entropy of a row."""
    return float(torch.special.entr(probabilities.mean(dim=0)).sum() - torch.special.entr(probabilities).sum(1).mean())


def compute_bnm(probabilities: Tensor) -> float:
    """Return the nuclear norm of the [N, K] `probabilities`, divided by N."""
    return float(torch.linalg.svdvals(probabilities).sum()) / len(probabilities)


def compute_class_ami(features: Tensor, predictions: Tensor) -> float:
    """Return the adjusted mutual information between `predictions` and k-means that starts at their centroids."""
    centroids = torch.stack([features[predictions == label].mean(dim=0) for label in predictions.unique()])
    if len(centroids) == 1:  # scikit-learn would give two constant labellings the maximum score.
        return 0.0
    clusters = KMeans(len(centroids), init=centroids.numpy(), n_init=1).fit_predict(features.numpy())
    return float(adjusted_mutual_info_score(predictions.numpy(), clusters))


@torch.no_grad()
def compute_mixval(
    model: Callable[[Tensor], Tensor], data: ImageDataset, predictions: Tensor, run: RunContext
) -> list[float]:
    """Return the fraction of mixed pairs that keep the first image's prediction, for pairs that are predicted alike
    and for pairs that are predicted differently. A fraction of no pairs is 0."""
    shuffled = torch.randperm(len(data), generator=randomness.make_generator(run.seed, "mixval"))
    fractions = []
    for order, is_alike in ((shuffled[predictions[shuffled].argsort(stable=True)], True), (shuffled, False)):
        pairs = torch.stack([order[:-1], order[1:]])
        pairs = pairs[:, (predictions[pairs[0]] == predictions[pairs[1]]) == is_alike]
        kept_count = 0
        for first, second in pairs.split(get_inference_batch_size(data.size, run.device), 1) if pairs.numel() else ():
            images = torch.lerp(data.batch(second, run.device), data.batch(first, run.device), _MIX_WEIGHT)
            kept_count += int((model(images).argmax(dim=1).cpu() == predictions[first]).sum())
        fractions.append(kept_count / max(1, pairs.shape[1]))
    return fractions


def validate_model(config: EvaluationConfig, run: RunContext, model: Classifier, data: ImageDataset) -> dict[str, Any]:
    """The validation job: return what every label-free selector reads.

    `stable` holds for each image whether the model's own prediction resists the attacks of `config`.
    """
    view = FrozenView(model.to(run.device))
    features, logits = (output.nan_to_num().cpu() for output in view.embed_all(data))
    probabilities, predictions = logits.softmax(dim=1), logits.argmax(dim=1)
    evaluator = Evaluator(view, LabelledDataset(data, predictions, model.architecture.classes), run)
    is_stable = evaluator.full_mask
    if config.threat:
        is_stable = evaluator.find_robust("+".join(config.attacks), config.threat, is_stable)
    return {
        "infomax": compute_infomax(probabilities),
        "bnm": compute_bnm(probabilities),
        "class-ami": compute_class_ami(features, predictions),
        "mixval": compute_mixval(view, data, predictions, run),
        "probabilities": probabilities.double().round(decimals=4).tolist(),
        "predictions": predictions.tolist(),
        "stable": is_stable.tolist(),
    }
