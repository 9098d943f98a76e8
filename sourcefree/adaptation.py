"""Adapting a source model to the target under its frozen classifier.

Without an attack this makes the standard target model (and without the pair loss, SHOT).
With one, the same losses on adversarial images make the robust target model.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import randomness
from robustcore.runtime.devices import to_device
from robustcore.training.losses import batch_pair_loss, compute_accuracy
from robustcore.training.method import Batch, Method, RunContext, Scalars
from sourcefree import shot
from sourcefree.balance import Balance
from sourcefree.config import AdaptationConfig


def corrupt_labels(labels: Tensor, class_count: int, accuracy: float, generator: torch.Generator) -> Tensor:
    """Return labels of which exactly the fraction `accuracy` is correct. The others get a random wrong class."""
    wrong = torch.randperm(len(labels), generator=generator) >= round(accuracy * len(labels))
    shift = torch.randint(1, class_count, labels.shape, generator=generator) * wrong
    return (labels + shift.to(labels.device)) % class_count


class Adaptation(Method):
    pseudo_labels: Tensor

    def __init__(
        self,
        config: AdaptationConfig,
        run: RunContext,
        start: Classifier,
        target: ImageDataset,
        teacher: Classifier | None = None,
        oracle: LabelledDataset | None = None,
    ) -> None:
        super().__init__(start, config.schedule, run, config.attack)
        self.config, self.target = config, target
        start.head.requires_grad_(False)
        self.balance = Balance(len(target), len(start.classes)) if config.uneven_classes else None
        labels = torch.zeros(len(target), dtype=torch.long)
        if teacher:
            labels = self._predict_labels(FrozenView(teacher.to(run.device), self.dtype))
        if oracle and config.oracle_accuracy is not None:
            generator = randomness.make_generator(run.seed, "oracle")
            labels = corrupt_labels(oracle.labels, len(oracle.classes), config.oracle_accuracy, generator)
        self.register_buffer("pseudo_labels", labels)

    def before_step(self, step: int) -> None:
        uses_own_labels = self.config.labels == "own" or (self.balance and self.config.labels == "none")
        is_estimate_fixed = self.balance and self.balance.is_uneven()  # balance.py explains why.
        if uses_own_labels and not is_estimate_fixed and step % self.schedule.steps_per_epoch == 0:
            self.pseudo_labels.copy_(self._predict_labels(self.frozen()))
        if self.balance and self.config.attack is None:  # Adversarial images need their own batch statistics.
            self.balance.set_batch_norm_modes(self.model)

    def _predict_labels(self, model: FrozenView) -> Tensor:
        if self.config.labels != "predictions" and not self.balance:
            return shot.assign_centroid_labels(*model.embed_all(self.target))
        labels = model.predict_all(self.target)  # Centroids would split a large class among the absent ones.
        if self.balance:
            self.balance.update(labels)
        return labels

    def get_phase(self, step: int) -> Hashable:
        return self.balance and self.balance.is_uneven()

    def load_batch(self, step: int) -> Batch:
        config, batch = self.config, {}
        if self.balance:
            rows = self.balance.sample_indices(self.schedule.batch_size)
            indices, images = to_device(rows, self.device), self.target.batch(rows, self.device, config.augmentation)
            batch["importance"] = to_device(self.balance.compute_importance(rows), self.device)
            batch["log_prior"] = to_device(self.balance.log_prior, self.device)
        else:
            indices, images = self.draw(self.target, step, config.augmentation)
        if config.labels != "none":
            batch["labels"] = self.pseudo_labels[indices]
        attack_inputs = self.load_attack(images, config.attack, step, config.eps_warmup, config.labels == "none")
        return {"images": images, **batch, **attack_inputs}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        config, labels, importance = self.config, batch.get("labels"), batch.get("importance", 1)
        features, logits = self.embed(self.attack(batch["images"], labels, config.attack, batch))
        scalars = {
            "loss/entropy": config.weights.entropy * shot.entropy_loss(logits, importance),
            "loss/diversity": config.weights.diversity * shot.diversity_loss(logits, batch.get("log_prior", 0)),
        }
        if labels is not None:
            losses = importance * F.cross_entropy(logits, labels, reduction="none")
            scalars["loss/pseudo_label"] = config.weights.pseudo_label * losses.mean()
            scalars["accuracy/pseudo_labels"] = compute_accuracy(logits, labels)
            if config.pairs:
                scalars["loss/pairs"] = batch_pair_loss(F.normalize(features, dim=1), labels, config.pairs)
        return scalars
