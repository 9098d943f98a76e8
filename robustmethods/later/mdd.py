"""MDD, as in the Transfer-Learning-Library."""

from collections.abc import Hashable
from typing import Annotated

from robustcore.config import Count, HeadShape, Number, UnitInterval
from robustcore.training.method import Batch, Scalars
from robustmethods.later.config import ReversalSettings, SgdLearningRate
from robustmethods.later.reversal import MarginDisparity, ReversalMethod
from robustmethods.spec import SearchRange


class Settings(ReversalSettings):
    learning_rate: SgdLearningRate = 0.004
    decay_rate: Number = 4.0
    weight_decay: Number = 5e-4
    margin: Annotated[Number, SearchRange(1, 6)] = 4.0
    bottleneck_dim: Count = 1024  # Also the width of each head's hidden layer.
    dropout: UnitInterval = 0.5

    def build_head(self) -> HeadShape:
        return HeadShape(bottleneck_dim=self.bottleneck_dim, hidden_dim=self.bottleneck_dim, dropout=self.dropout)


class Mdd(ReversalMethod):
    """CE(f(xs), ys) + M(xs, xt)."""

    settings: Settings

    def prepare(self) -> None:
        self.settings = Settings(**self.config.settings)
        self.disparity = MarginDisparity(self.model.head, self.settings.margin)

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        return self.disparity.compute_mdd_losses(self, batch)
