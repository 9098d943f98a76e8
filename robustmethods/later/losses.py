"""Losses that several later methods use, as pure functions of tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LOG_OFFSET = 1e-6


def reverse_gradient(features: Tensor, strength: Tensor) -> Tensor:
    """Return the values of `features`, with their gradient multiplied by -`strength`."""
    return features.detach() - strength * (features - features.detach())


def compute_divergences(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """Return the [N] values of KL(softmax(reference_logits), softmax(logits)), with a gradient through both."""
    reference = reference_logits.log_softmax(dim=1)
    return (reference.exp() * (reference - logits.log_softmax(dim=1))).sum(dim=1)


def compute_domain_loss(domain_logits: Tensor) -> Tensor:
    """The cross-entropy of [2N, 1] log-odds of the source domain, for N source images followed by N target images."""
    source, target = domain_logits.chunk(2)
    return (F.softplus(-source).mean() + F.softplus(target).mean()) / 2


def compute_margin_disparity(logits: Tensor, auxiliary_logits: Tensor, margin: float) -> Tensor:
    """MDD's M(xs, xt), from both heads' [2N, K] logits of N source images followed by N target images.

    It is small if the auxiliary head agrees with the main head on the source and disagrees on the target.
    """
    source_labels, target_labels = logits.argmax(dim=1).chunk(2)
    source, target = auxiliary_logits.chunk(2)
    agreement = target.softmax(dim=1).gather(1, target_labels[:, None])
    return margin * F.cross_entropy(source, source_labels) - torch.log(1 - agreement + _LOG_OFFSET).mean()
