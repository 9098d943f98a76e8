"""SRDC (Tang, Chen and Jia, CVPR 2020), as UCAT's released code uses it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.training.losses import compute_accuracy, compute_centroids, compute_squared_distances
from ucat.config import Srdc


def run_kmeans(features: Tensor, centres: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """Return [N] assignments and [K, D] centres. An empty cluster keeps its centre."""
    for _ in range(rounds):
        assignments = compute_squared_distances(features, centres).argmin(dim=1)
        centres = compute_centroids(features, assignments, centres)
    return assignments, centres


def compute_similarity(features: Tensor, centres: Tensor) -> Tensor:
    """Return the [N, K] Student-t similarities, which serve as the logits of a second prediction."""
    return 1 / (1 + compute_squared_distances(features, centres))


def clustering_loss(logits: Tensor, kmeans_labels: Tensor, kmeans_weight: Tensor | float) -> Tensor:
    """Cross-entropy of p against q, proportional to p / sqrt(sum of p over the batch).

    The gradient flows through q. The fraction `kmeans_weight` of q is the k-means label instead.
    """
    log_p = logits.log_softmax(dim=1)
    q = (log_p - log_p.logsumexp(dim=0) / 2).softmax(dim=1)
    return kmeans_weight * F.nll_loss(log_p, kmeans_labels) - (1 - kmeans_weight) * (q * log_p).sum(dim=1).mean()


def compute_ramp(progress: float) -> float:
    """Return the weight of all terms but the source classifier's, at the fraction `progress` of the steps."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


class SrdcLoss(nn.Module):
    kmeans_labels: Tensor

    def __init__(self, config: Srdc, class_count: int, feature_dim: int, target_count: int) -> None:
        super().__init__()
        self.config = config
        self.centres = nn.Parameter(torch.zeros(class_count, feature_dim))
        self.register_buffer("kmeans_labels", torch.zeros(target_count, dtype=torch.long))

    @torch.no_grad()
    def cluster(
        self, source_features: Tensor, labels: Tensor, features: Tensor, logits: Tensor, is_first_epoch: bool
    ) -> None:
        """Run k-means on all target features, and reinitialise the learnable centres."""
        source = compute_centroids(source_features, labels, self.centres)
        start = source if is_first_epoch else compute_centroids(features, logits.argmax(dim=1), source)
        assignments, target = run_kmeans(features, start, self.config.kmeans_rounds)
        self.kmeans_labels.copy_(assignments)
        self.centres.copy_(target if self.config.centres_from == "target" else (source + target) / 2)

    def forward(
        self,
        source: tuple[Tensor, Tensor],
        labels: Tensor,
        target: tuple[Tensor, Tensor],
        indices: Tensor,
        ramp: Tensor | float,
        kmeans_weight: Tensor | float,
    ) -> dict[str, Tensor]:
        """Return the four terms, from the (features, logits) of a source batch and of a target batch."""
        kmeans_labels = self.kmeans_labels[indices]
        return {
            "loss/source_classifier": F.cross_entropy(source[1], labels),
            "loss/target_classifier": ramp * clustering_loss(target[1], kmeans_labels, kmeans_weight),
            **self.compute_centre_losses(source[0], labels, target[0], kmeans_labels, ramp, kmeans_weight),
            "accuracy/source": compute_accuracy(source[1], labels),
        }

    def compute_centre_losses(
        self,
        source_features: Tensor,
        labels: Tensor,
        features: Tensor,
        kmeans_labels: Tensor,
        ramp: Tensor | float,
        kmeans_weight: Tensor | float,
    ) -> dict[str, Tensor]:
        """Return the two terms whose logits are the similarities to the learnable centres."""
        source_logits, logits = (compute_similarity(each, self.centres) for each in (source_features, features))
        if self.config.normalize_similarity:
            source_logits, logits = source_logits.log(), logits.log()
        return {
            "loss/source_centres": ramp * F.cross_entropy(source_logits, labels),
            "loss/target_centres": ramp * clustering_loss(logits, kmeans_labels, kmeans_weight),
        }
