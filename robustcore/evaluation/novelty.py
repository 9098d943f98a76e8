"""Detect images that resemble no class, by the cosine of their features with the classes' mean features."""

import torch
from torch import Tensor
from torch.nn import functional as F

_FALSE_ALARM_RATE = 0.05


class NoveltyDetector:
    """Fitted to the [N, D] features and [N] predicted labels of reference images, about 5% of which it would mark."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        directions, membership = F.normalize(features, dim=1), F.one_hot(labels).float()
        sums = membership.T @ directions
        self.centres = F.normalize(sums, dim=1)
        # A reference image is compared with its class's mean without itself, as a new image would be.
        own = F.cosine_similarity(directions, sums[labels] - directions)
        similarities = torch.scatter(directions @ self.centres.T, 1, labels[:, None], own[:, None]).amax(dim=1)
        self.threshold = similarities.quantile(_FALSE_ALARM_RATE)

    def find_unfamiliar(self, features: Tensor) -> Tensor:
        """Return the [N] mask of the images that resemble no class."""
        return (F.normalize(features, dim=1) @ self.centres.T).amax(dim=1) < self.threshold
