"""Losses and cluster arithmetic that both papers use, as pure functions of tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.config import PairLoss


def compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the [N, M] squared Euclidean distances between [N, D] and [M, D] features."""
    return (left.square().sum(1, keepdim=True) + right.square().sum(1) - 2 * left @ right.T).clamp_min(0)


def pair_loss(
    features: Tensor, labels: Tensor, others: Tensor, other_labels: Tensor, pair_mask: Tensor, config: PairLoss
) -> Tensor:
    """UCAT's equation 2, times its weight, over the pairs of [N, D] and [M, D] features.

    A same-class pair contributes its squared distance, and any other pair its squared hinge loss at the margin.
    `pair_mask` selects among the [N, M] pairs. The reduction `mean` is the paper's; `balanced` averages the
    two kinds of pair separately and weights each by 1/2, as the released code does.
    """
    squared = compute_squared_distances(features, others)
    # The square root has an infinite gradient at 0, the distance of identical features.
    hinge = (config.margin - squared.clamp_min(1e-12).sqrt()).relu().square()
    same = labels[:, None] == other_labels
    if config.reduction == "mean":
        return config.weight * masked_mean(torch.where(same, squared, hinge), pair_mask)
    return config.weight * (masked_mean(squared, same & pair_mask) + masked_mean(hinge, ~same & pair_mask)) / 2


def batch_pair_loss(features: Tensor, labels: Tensor, config: PairLoss) -> Tensor:
    """The pair loss over all pairs of distinct images of one batch."""
    distinct = ~torch.eye(len(features), dtype=torch.bool, device=features.device)
    return pair_loss(features, labels, features, labels, distinct, config)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the values that `mask` selects, or 0 if it selects none."""
    mask = mask.expand_as(values)
    return (values * mask).sum() / mask.sum().clamp_min(1)


def compute_accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the percentage of predictions that equal the labels."""
    return 100 * (logits.argmax(dim=1) == labels).float().mean()


def compute_centroids(features: Tensor, membership: Tensor, fallback: Tensor) -> Tensor:
    """Return the [K, D] class means of [N, D] features, under [N] labels or [N, K] weights.

    A class with no members keeps its row of `fallback`.
    """
    weights = membership if membership.dim() == 2 else F.one_hot(membership, len(fallback)).float()
    mass = weights.sum(dim=0)[:, None]
    return torch.where(mass > 0, weights.T @ features / mass.clamp_min(1e-30), fallback)
