"""The teacher for small images: trained on the augmented source, then adapted to the target without it."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.runtime.devices import to_device
from robustcore.training.losses import compute_accuracy
from robustcore.training.method import Batch, RunContext, Scalars
from robustcore.training.supervised import Supervised
from robustmethods.tuned.config import PSEUDO_LABELLED_IMAGES_PER_EPOCH, SelfTrainingConfig
from robustmethods.tuned.labelled import sample_labelled_batch
from robustmethods.tuned.one_cycle import OneCycle
from sourcefree import shot
from sourcefree.balance import Balance

_INVERSE_TEMPERATURE = 2
_MIN_ANCHOR_CONFIDENCE, _ANCHOR_WEIGHT = 0.5, 4


def select_anchors(labels: Tensor, confidences: Tensor) -> Tensor:
    """Return the mask of the confident predictions that are in the more confident half of their class."""
    is_anchor = confidences >= _MIN_ANCHOR_CONFIDENCE
    for label in labels.unique():
        is_anchor &= (labels != label) | (confidences >= confidences[labels == label].median())
    return is_anchor


class SourceTraining(OneCycle, Supervised):
    """Supervised training with the one-cycle schedule."""


class SelfTraining(OneCycle):
    """With the head frozen, each image's sharpened prediction is the label of an augmented copy.

    With `fixed_prior`, the first uneven estimate of the class distribution is final, and the most confident images
    of each class keep their labels. Otherwise a cluster of images takes the label of its majority, also if
    that majority is wrong, and no uniform prior restores the lost class.
    """

    anchors: Tensor

    def __init__(
        self,
        config: SelfTrainingConfig,
        run: RunContext,
        start: Classifier,
        target: ImageDataset,
        labelled: LabelledDataset | None = None,
    ) -> None:
        super().__init__(start, config.schedule, run, None)
        self.config, self.target, self.labelled = config, target, labelled
        # The subset of the target that this epoch samples from.
        self.epoch_rows = torch.arange(min(len(target), PSEUDO_LABELLED_IMAGES_PER_EPOCH))
        self.balance = Balance(len(self.epoch_rows), len(start.classes))
        start.head.requires_grad_(False)
        if config.fixed_prior:  # One row for each of `epoch_rows`: a one-hot label, or zeros.
            self.register_buffer("anchors", torch.zeros(len(self.epoch_rows), len(start.classes)))

    def get_extra_state(self) -> Tensor:
        return self.epoch_rows

    def set_extra_state(self, state: Tensor) -> None:
        self.epoch_rows = state.cpu()

    def before_step(self, step: int) -> None:
        if step % self.schedule.steps_per_epoch == 0 and not (self.config.fixed_prior and self.balance.is_uneven()):
            self.epoch_rows = torch.randperm(len(self.target))[: len(self.epoch_rows)]
            logits = self.frozen().embed_all(self.target.select(self.epoch_rows))[1]
            confidences, labels = logits.softmax(dim=1).max(dim=1)
            self.balance.update(labels)
            if self.config.fixed_prior and self.balance.is_uneven():
                self.anchors.copy_(F.one_hot(labels, logits.shape[1]) * select_anchors(labels, confidences)[:, None])
        self.balance.set_batch_norm_modes(self.model)

    def get_phase(self, step: int) -> Hashable:
        return self.balance.is_uneven()

    def load_batch(self, step: int) -> Batch:
        indices = self.balance.sample_indices(self.schedule.batch_size)
        rows = self.epoch_rows[indices]
        views = [self.target.batch(rows, self.device), self.target.batch(rows, self.device, self.config.augmentation)]
        batch = {"log_prior": to_device(self.balance.log_prior, self.device)}
        if self.config.fixed_prior:
            batch["anchors"] = self.anchors[to_device(indices, self.device)]
        if self.labelled:
            images, batch["labels"] = sample_labelled_batch(
                self.labelled, len(self.target), len(rows), self.config.augmentation
            )
            views.append(images)
        return {"views": torch.cat(views), **batch}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        logits, augmented_logits, *labelled_logits = self.embed(batch["views"])[1].split(self.schedule.batch_size)
        soft_labels = (_INVERSE_TEMPERATURE * logits.detach()).softmax(dim=1)
        scalars = {
            "loss/consistency": F.cross_entropy(augmented_logits, soft_labels),
            "loss/entropy": self.config.entropy_weight * shot.entropy_loss(logits),
            "loss/diversity": shot.diversity_loss(logits, batch["log_prior"]),
            "accuracy/views_agree": compute_accuracy(augmented_logits, logits.argmax(dim=1)),
        }
        if self.config.fixed_prior:
            scalars["loss/anchors"] = _ANCHOR_WEIGHT * F.cross_entropy(logits, batch["anchors"])
        if self.labelled:
            scalars["loss/labelled"] = F.cross_entropy(labelled_logits[0], batch["labels"])
        return scalars
