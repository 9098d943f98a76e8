"""Quality-quantity auto-balanced pseudo-labelling (Section III-D)."""

import copy

import torch
from torch import Tensor

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from ucat.config import PseudoLabels

_STATISTICS_BATCH_SIZE = 93  # The batch size of the released code.


def compute_quality_and_quantity(probabilities: Tensor, labels: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Return the two factors of equation 5, each [K, L], for the thresholds 0, 1/L, ..., (L - 1)/L."""
    class_count = probabilities.shape[1]
    confidence, predicted = probabilities.cpu().max(dim=1)
    # Bin l holds the confidences in (l/L, (l + 1)/L].
    bin_indices = predicted * bins + torch.bucketize(confidence, torch.arange(1, bins) / bins)

    def sum_per_bin(values: Tensor) -> Tensor:
        return torch.bincount(bin_indices, values.double(), class_count * bins).view(class_count, bins)

    def sum_above(values: Tensor) -> Tensor:
        return values.flip(1).cumsum(1).flip(1)

    count = sum_per_bin(torch.ones_like(confidence))
    accuracy = sum_per_bin(predicted == labels.cpu()) / count.clamp_min(1)
    calibration = 1 - (accuracy - sum_per_bin(confidence) / count.clamp_min(1)).abs()  # Equation 4.
    quality = sum_above(accuracy * calibration) / sum_above(count > 0).clamp_min(1)
    return quality, sum_above(count) / count.sum(dim=1, keepdim=True).clamp_min(1)


def select_thresholds(probabilities: Tensor, labels: Tensor, bins: int) -> Tensor:
    """Return the [K] thresholds that maximise equation 5. A tie selects the higher threshold.

    A class that is never predicted scores 0 at every threshold, so it gets the highest threshold.
    """
    quality, quantity = compute_quality_and_quantity(probabilities, labels, bins)
    return (bins - 1 - (quality * quantity).flip(1).argmax(dim=1)) / bins


def apply_thresholds(probabilities: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [N] predicted labels, and the mask of those above their class's threshold."""
    confidence, predicted = probabilities.max(dim=1)
    return predicted, confidence > thresholds.to(probabilities.device)[predicted]


def choose_thresholds(probabilities: Tensor, calibration: LabelledDataset, config: PseudoLabels) -> Tensor:
    """Return the [K] thresholds of `config`: QUAPL's for the `probabilities` of `calibration`, or a constant."""
    if config.threshold == "quapl":
        return select_thresholds(probabilities, calibration.labels, config.bins)
    return torch.full((len(calibration.classes),), config.threshold)


@torch.no_grad()
def predict_with_batch_statistics(model: Classifier, images: ImageDataset) -> Tensor:
    """Return [N, K] probabilities from a copy of `model` in training mode, which normalises by each random batch."""
    model, device = copy.deepcopy(model).train(), model.mean.device
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    batches = order.tensor_split(max(1, len(images) // _STATISTICS_BATCH_SIZE))
    return torch.cat([model(images.batch(rows, device)) for rows in batches])[order.argsort()].softmax(dim=1)


def predict_probabilities(generator: FrozenView, images: ImageDataset, config: PseudoLabels) -> Tensor:
    if config.batch_statistics:
        return predict_with_batch_statistics(generator.source, images)
    return generator.embed_all(images)[1].softmax(dim=1)


def assign_pseudo_labels(
    generator: FrozenView, target: ImageDataset, calibration: LabelledDataset, config: PseudoLabels
) -> tuple[Tensor, Tensor]:
    """Return the [N] pseudo-labels of `target` and their validity mask, with thresholds chosen on `calibration`."""
    thresholds = choose_thresholds(predict_probabilities(generator, calibration.images, config), calibration, config)
    return apply_thresholds(predict_probabilities(generator, target, config), thresholds)
