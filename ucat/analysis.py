"""Analyse QUAPL with the target's true labels (an oracle): Table VI and Figures 3, 7 and 8."""

from typing import Any

import torch

from robustcore.data.images import LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.training.method import RunContext
from ucat import quapl
from ucat.config import PseudoLabels

FIXED_THRESHOLDS = (0.8, 0.9)


def analyse_pseudo_labels(
    config: PseudoLabels, run: RunContext, model: Classifier, calibration: LabelledDataset, target: LabelledDataset
) -> dict[str, Any]:
    """Return equation 5's curves on the source, the thresholds in both domains, and each rule's per-class counts."""
    view, class_count = FrozenView(model.to(run.device)), len(target.classes)
    source_probabilities, probabilities = (
        quapl.predict_probabilities(view, data.images, config).cpu() for data in (calibration, target)
    )
    quality, quantity = quapl.compute_quality_and_quantity(source_probabilities, calibration.labels, config.bins)
    source_thresholds = quapl.select_thresholds(source_probabilities, calibration.labels, config.bins)
    rules = {str(value): torch.full((class_count,), value) for value in FIXED_THRESHOLDS} | {"quapl": source_thresholds}
    counts = {}
    for rule, thresholds in rules.items():
        labels, valid = quapl.apply_thresholds(probabilities, thresholds)
        groups = {"predicted": labels, "valid": labels[valid], "right": labels[valid & (labels == target.labels.cpu())]}
        counts[rule] = {name: torch.bincount(group, minlength=class_count).tolist() for name, group in groups.items()}
    return {
        "classes": list(target.classes),
        "quality": quality.tolist(),
        "quantity": quantity.tolist(),
        "source_thresholds": source_thresholds.tolist(),
        "target_thresholds": quapl.select_thresholds(probabilities, target.labels, config.bins).tolist(),
        "counts": counts,
    }
