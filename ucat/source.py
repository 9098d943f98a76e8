"""The discriminative and robust source model (Section III-B): equation 1 plus equation 2."""

from torch import Tensor

from robustcore.training.losses import batch_pair_loss
from robustcore.training.supervised import Supervised
from ucat.config import SourceConfig


class SourceTraining(Supervised):
    config: SourceConfig

    def compute_supervised_losses(self, features: Tensor, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        scalars = super().compute_supervised_losses(features, logits, labels)
        if self.config.contrast:
            scalars["loss/contrast"] = batch_pair_loss(features, labels, self.config.contrast)
        return scalars
