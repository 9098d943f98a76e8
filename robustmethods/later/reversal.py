"""What DANN, MDD and TAROT share: the schedules of training through a gradient reversal, and MDD's loss."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.training.method import Batch, Method, Scalars
from robustmethods.later.config import ReversalSettings
from robustmethods.later.losses import compute_margin_disparity, reverse_gradient
from robustmethods.later.method import TwoDomainMethod

_MDD_REVERSAL_STRENGTH = 0.1


class ReversalMethod(TwoDomainMethod):
    settings: ReversalSettings

    def get_rate_factor(self, progress: float) -> float:
        return float((1 + self.settings.decay_rate * progress) ** -self.schedule.optimizer.decay_power)

    def load_batch(self, step: int) -> Batch:
        ramp = math.tanh(self.settings.ramp_rate * step / self.schedule.steps)
        return super().load_batch(step) | self.load_scalars(ramp=ramp)


class MarginDisparity(nn.Module):
    """An auxiliary head of the main head's shape, which minimises M(xs, xt) while the features maximise it."""

    def __init__(self, main_head: nn.Module, margin: float) -> None:
        super().__init__()
        self.head, self.margin = copy.deepcopy(main_head).cpu(), margin  # Initial weights come from the CPU's stream.
        for layer in self.head.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def forward(self, features: Tensor, logits: Tensor, ramp: Tensor) -> Tensor:
        """`features` and `logits` are those of N source images followed by N target images."""
        auxiliary_logits = self.head(reverse_gradient(features, _MDD_REVERSAL_STRENGTH * ramp))
        return compute_margin_disparity(logits, auxiliary_logits, self.margin)

    def compute_mdd_losses(self, method: Method, batch: Batch) -> Scalars:
        """Return CE(f(xs), ys) and M(xs, xt) for the model of `method`."""
        features, logits = method.embed(torch.cat([batch["source_images"], batch["target_images"]]))
        return {
            "loss/source": F.cross_entropy(logits.chunk(2)[0], batch["source_labels"]),
            "loss/disparity": self(features, logits, batch["ramp"]),
        }
