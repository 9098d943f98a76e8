"""DANN, as in the Transfer-Learning-Library."""

from collections.abc import Hashable

import torch
from torch import nn
from torch.nn import functional as F

from robustcore.config import Count, HeadShape, Number
from robustcore.training.method import Batch, Scalars
from robustmethods.later.config import LossWeight, ReversalSettings, SgdLearningRate
from robustmethods.later.losses import compute_domain_loss, reverse_gradient
from robustmethods.later.reversal import ReversalMethod


class Settings(ReversalSettings):
    learning_rate: SgdLearningRate = 0.01
    weight_decay: Number = 1e-3
    domain_weight: LossWeight = 1.0
    bottleneck_dim: Count = 256
    discriminator_dim: Count = 1024

    def build_head(self) -> HeadShape:
        return HeadShape(bottleneck_dim=self.bottleneck_dim)


class Dann(ReversalMethod):
    """CE(f(xs), ys) + the cross-entropy of a domain discriminator, which reads the features through a reversal."""

    settings: Settings

    def prepare(self) -> None:
        self.settings = Settings(**self.config.settings)
        hidden_dim, self.discriminator = self.settings.discriminator_dim, nn.Sequential()
        for input_dim in (self.model.feature_dim, hidden_dim):
            self.discriminator.extend([nn.Linear(input_dim, hidden_dim), nn.BatchNorm1d(hidden_dim), nn.ReLU()])
        self.discriminator.append(nn.Linear(hidden_dim, 1))

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        features, logits = self.embed(torch.cat([batch["source_images"], batch["target_images"]]))
        domain_logits = self.discriminator(reverse_gradient(features, batch["ramp"]))
        return {
            "loss/source": F.cross_entropy(logits.chunk(2)[0], batch["source_labels"]),
            "loss/domain": self.settings.domain_weight * compute_domain_loss(domain_logits),
        }
