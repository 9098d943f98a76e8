"""DART (SaTML 2025): adversarial training on pseudo-labels, against a domain discriminator."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.training.method import Batch, Scalars
from robustmethods.later.at_uda import AtUda
from robustmethods.later.config import DiscriminatorSettings, LossWeight


class Settings(DiscriminatorSettings):
    target_weight: LossWeight = 1.0
    source_attack: Literal["clean", "labels", "kl"] = "clean"  # What gives xs*.


class Dart(AtUda):
    """The network minimises CE(f(xs*), ys) + target_weight * CE(f(xt'), y) - domain_weight * D(xs*, xt').

    The labels y are the predictions of the teacher, `start`. xt' maximises the same loss with the network's own
    predictions in place of y.
    """

    settings: Settings
    settings_type = Settings
    pseudo_labels: Tensor

    def prepare(self) -> None:
        super().prepare()
        self.register_buffer("pseudo_labels", self.frozen().predict_all(self.target))

    def load_batch(self, step: int) -> Batch:
        batch, source_attack = super().load_batch(step), self.settings.source_attack
        if source_attack != "clean":
            attack_inputs = self.load_attack_inputs(batch["source_images"], step, label_free=source_attack == "kl")
            batch["source_offset"] = attack_inputs["offset"]
        return batch

    def attack_domains(self, batch: Batch) -> list[Tensor]:
        settings, source_images = self.settings, batch["source_images"]
        if settings.source_attack != "clean":
            labels = batch["source_labels"] if settings.source_attack == "labels" else None
            attack_inputs = batch | {"offset": batch["source_offset"]}
            source_images = self.attack(source_images, labels, self.config.attack, attack_inputs)
        model = self.frozen()

        def compute_attack_losses(images: Tensor, own_labels: Tensor) -> Tensor:
            features, logits = model.embed(images)
            domain_losses = F.softplus(self.discriminator(features))[:, 0] / 2  # The target is half of D's batch.
            label_losses = F.cross_entropy(logits, own_labels, reduction="none")
            return settings.target_weight * label_losses - settings.domain_weight * domain_losses

        with torch.no_grad():
            own_labels = model(batch["target_images"]).argmax(dim=1)
        return [source_images, self.maximize_losses(compute_attack_losses, batch["target_images"], own_labels, batch)]

    def compute_label_losses(self, source_logits: Tensor, target_logits: Tensor, batch: Batch) -> Scalars:
        target_loss = F.cross_entropy(target_logits, self.pseudo_labels[batch["target_indices"]])
        source_losses = super().compute_label_losses(source_logits, target_logits, batch)
        return source_losses | {"loss/target": self.settings.target_weight * target_loss}
