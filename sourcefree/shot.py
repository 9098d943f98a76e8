"""SHOT's losses and pseudo-labels (Liang, Hu and Feng, ICML 2020), as pure functions."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.training.losses import compute_centroids


def entropy_loss(logits: Tensor, importance: Tensor | float = 1) -> Tensor:
    """Return the mean entropy of the predictions for [N, K] logits."""
    return -(importance * (logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)).mean()


def diversity_loss(logits: Tensor, log_prior: Tensor | float = 0) -> Tensor:
    """Return the negative entropy of the batch's mean prediction.

    With a [K] `log_prior` over the classes, it is the KL divergence from that prior.
    """
    log_mean = logits.log_softmax(dim=1).logsumexp(dim=0) - math.log(len(logits))
    return (log_mean.exp() * (log_mean - log_prior)).sum()


def assign_centroid_labels(features: Tensor, logits: Tensor) -> Tensor:
    """Return the [N] nearest centroids by cosine. Centroids are weighted by the softmax, then refined once.

    A class without a centroid is never assigned.
    """
    directions = F.normalize(features, dim=1)
    absent = directions.new_zeros(logits.shape[1], directions.shape[1])
    membership = logits.softmax(dim=1)
    for _ in range(2):
        centres = compute_centroids(directions, membership, absent)
        cosines = directions @ F.normalize(centres, dim=1).T
        membership = cosines.masked_fill(~centres.any(dim=1), -torch.inf).argmax(dim=1)
    return membership
