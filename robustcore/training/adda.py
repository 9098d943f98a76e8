"""ADDA (Tzeng et al., CVPR 2017): train the target encoder until a discriminator confuses it with the source's."""

from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from robustcore.config import Adda


class AddaLoss(nn.Module):
    def __init__(self, config: Adda, feature_dim: int) -> None:
        super().__init__()
        self.weight = config.weight
        self.discriminator = nn.Sequential(
            nn.Linear(feature_dim, config.hidden),
            nn.ReLU(),
            nn.Linear(config.hidden, config.hidden),
            nn.ReLU(),
            nn.Linear(config.hidden, 1),
        )

    def forward(self, source_features: Tensor, target_features: Tensor) -> dict[str, Tensor]:
        """Return both losses. Each has a gradient only for its own network, so one backward pass suffices."""
        source = self.discriminator(source_features.detach())
        target = self.discriminator(target_features.detach())
        detached = {name: value.detach() for name, value in self.discriminator.named_parameters()}
        encoder_logits = functional_call(self.discriminator, detached, (target_features,))
        return {
            "loss/discriminator": (F.softplus(-source).mean() + F.softplus(target).mean()) / 2,
            "loss/adda": self.weight * F.softplus(-encoder_logits).mean(),
        }
