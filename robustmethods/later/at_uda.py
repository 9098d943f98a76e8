"""AT+UDA, a baseline of DART: PGD training on the source, whose features are aligned with the clean target's."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.training.method import Batch, Scalars
from robustcore.training.optimizers import ScheduledOptimizer
from robustmethods.later.config import DiscriminatorSettings
from robustmethods.later.losses import compute_domain_loss
from robustmethods.later.method import TwoDomainMethod

_HIDDEN_LAYER_COUNT = 4


class Settings(DiscriminatorSettings):
    pass


class AtUda(TwoDomainMethod):
    """The discriminator minimises D(xs', xt). Then the network minimises CE(f(xs'), ys) - domain_weight * D."""

    settings: DiscriminatorSettings
    settings_type: type[DiscriminatorSettings] = Settings

    def prepare(self) -> None:
        self.settings = self.settings_type(**self.config.settings)
        hidden_dim, self.discriminator = self.settings.discriminator_dim, nn.Sequential()
        for input_dim in [self.model.feature_dim] + [hidden_dim] * (_HIDDEN_LAYER_COUNT - 1):
            self.discriminator.extend([nn.Linear(input_dim, hidden_dim), nn.ReLU()])
        self.discriminator.append(nn.Linear(hidden_dim, 1))

    def build_optimizers(self) -> list[ScheduledOptimizer]:
        config, settings = self.schedule.optimizer, self.settings
        discriminator_config = config.copy_with(
            learning_rate=settings.discriminator_learning_rate, weight_decay=settings.discriminator_weight_decay
        )
        return [
            ScheduledOptimizer(config, self.model.parameters(), self.get_rate_factor, self.get_slow_parameters()),
            ScheduledOptimizer(discriminator_config, self.discriminator.parameters(), self.get_rate_factor),
        ]

    def load_batch(self, step: int) -> Batch:
        batch = super().load_batch(step)
        return batch | self.load_attack_inputs(batch["source_images"], step)

    def attack_domains(self, batch: Batch) -> list[Tensor]:
        """Return the source and the target images that the step trains on."""
        source_images = self.attack(batch["source_images"], batch["source_labels"], self.config.attack, batch)
        return [source_images, batch["target_images"]]

    def compute_label_losses(self, source_logits: Tensor, target_logits: Tensor, batch: Batch) -> Scalars:
        return {"loss/source": F.cross_entropy(source_logits, batch["source_labels"])}

    def update(self, batch: Batch, phase: Hashable, optimizers: list[ScheduledOptimizer]) -> Scalars:
        network_optimizer, discriminator_optimizer = optimizers
        features, logits = self.embed(torch.cat(self.attack_domains(batch)))
        for _ in range(self.settings.discriminator_steps):
            discriminator_optimizer.minimize(compute_domain_loss(self.discriminator(features.detach())))
        source_logits, target_logits = logits.chunk(2)
        scalars = self.compute_label_losses(source_logits, target_logits, batch)
        scalars["loss/domain"] = -self.settings.domain_weight * compute_domain_loss(self.discriminator(features))
        return self.minimize(scalars, network_optimizer)
