"""Source anchored learning (Section III-C)."""

import math

import torch
from torch import Tensor

from robustcore.config import PairLoss
from robustcore.training.losses import pair_loss


def sal_loss(
    clean: Tensor,
    adversarial: Tensor,
    pseudo_labels: Tensor,
    valid: Tensor,
    source_anchors: Tensor,
    anchor_labels: Tensor,
    config: PairLoss,
) -> Tensor:
    """Equation 3: the pair loss of clean and of adversarial [N, D] target features against [M, D] anchors."""
    losses = [
        pair_loss(features, pseudo_labels, source_anchors, anchor_labels, valid[:, None], config)
        for features in (clean, adversarial)
    ]
    return losses[0] + losses[1]


class BalancedSampler:
    """Draws ceil(batch / K) source images of each class: line 6 of Algorithm 1."""

    def __init__(self, labels: Tensor, batch_size: int) -> None:
        labels = labels.cpu()
        self.sorted_indices = labels.argsort(stable=True)
        self.counts = labels.unique(return_counts=True)[1][:, None]
        self.starts = self.counts.cumsum(dim=0) - self.counts
        self.samples_per_class = math.ceil(batch_size / len(self.counts))

    def draw(self) -> Tensor:
        offsets = torch.randint(2**62, (len(self.counts), self.samples_per_class)) % self.counts
        return self.sorted_indices[(self.starts + offsets).flatten()]
