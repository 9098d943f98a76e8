"""SRoUDA (AAAI 2023): adversarial self-training, whose teacher learns from the student's source loss."""

import copy
from collections.abc import Hashable
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import RandAugment

from robustcore.config import Number, UnitInterval
from robustcore.runtime import distributed
from robustcore.training.method import Batch, Scalars
from robustcore.training.optimizers import ScheduledOptimizer
from robustmethods.later.config import LaterSettings, SgdLearningRate
from robustmethods.later.mdd import Mdd
from robustmethods.later.method import TwoDomainMethod, compute_cosine_factor, rename_teacher_scalars
from robustmethods.spec import SearchRange

_MASKED_LOSS_WEIGHT = 0.1
_MAX_DIGIT_SIZE = 32
_DIGIT_MASK, _PHOTO_MASK = (2, 0.85), (8, 0.25)  # The side of a patch, and the fraction of patches that is zeroed.
_AUGMENTATION_GROUP_SIZE = 8  # The number of images that share one draw of RandAugment's operations.
_TARGET_IMAGES_PER_SOURCE_IMAGE = 8


class Settings(LaterSettings):
    learning_rate: SgdLearningRate = 0.01
    weight_decay: Number = 0.0
    teacher_learning_rate: Annotated[Number, SearchRange(1e-5, 1e-3, log=True)] = 1e-4
    teacher_pretrained_scale: Number = 0.01
    threshold: Annotated[UnitInterval, SearchRange(0.6, 0.99)] = 0.95
    cutout_fraction: Annotated[UnitInterval, SearchRange(0, 0.5)] = 0.25  # The cutout's side over the image's.


def mask_patches(images: Tensor, patch_size: int, fraction: float) -> Tensor:
    """Zero a random `fraction` of each image's square patches."""
    size = images.shape[-1]
    patch_indices = torch.arange(size, device=images.device) // patch_size
    patches_per_side = -(-size // patch_size)
    ranks = torch.rand(len(images), patches_per_side**2, device=images.device).argsort(dim=1)
    is_kept = (ranks >= round(fraction * patches_per_side**2)).view(-1, 1, patches_per_side, patches_per_side)
    return images * is_kept[:, :, patch_indices[:, None], patch_indices]


def augment_strongly(images: Tensor, cutout_fraction: float) -> Tensor:
    """Apply RandAugment, then fill a random square of each image with gray."""
    transform, size = RandAugment(num_ops=2, magnitude=10), images.shape[-1]
    images = torch.cat([transform(group) for group in images.split(_AUGMENTATION_GROUP_SIZE)]).clamp_(0, 1)
    centres = size * torch.rand(2, len(images), 1, 1, device=images.device)
    rows, columns = (torch.arange(size, device=images.device) + 0.5 - centres).abs() < cutout_fraction * size / 2
    return images.masked_fill_(rows[..., None] & columns[:, :, None], 0.5).contiguous(memory_format=torch.channels_last)


class MaskedMdd(Mdd):
    """SRoUDA's pretraining: MDD, plus 0.1 M(xs, masked xt)."""

    batches_per_step = 4

    def load_batch(self, step: int) -> Batch:
        batch, mask = super().load_batch(step), _DIGIT_MASK if self.target.size <= _MAX_DIGIT_SIZE else _PHOTO_MASK
        return batch | {"masked_images": mask_patches(batch["target_images"], *mask)}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        with self.freeze_batch_norm_stats():  # The trained model never sees masked images.
            features, logits = self.embed(torch.cat([batch["source_images"], batch["masked_images"]]))
        masked_loss = _MASKED_LOSS_WEIGHT * self.disparity(features, logits, batch["ramp"])
        return super().compute_losses(batch, phase) | {"loss/masked_disparity": masked_loss}


class Srouda(TwoDomainMethod):
    """The student minimises CE(S(u'), argmax T(w)), for a plain view w and an attacked strong view u'."""

    batches_per_step = 3

    def prepare(self) -> None:
        self.settings = Settings(**self.config.settings)
        self.teacher = self.wrap_trainable_teacher(copy.deepcopy(self.model))

    def build_optimizers(self) -> list[ScheduledOptimizer]:
        config, settings = self.schedule.optimizer, self.settings
        teacher_config = config.copy_with(
            learning_rate=settings.teacher_learning_rate, pretrained_scale=settings.teacher_pretrained_scale
        )
        return [
            ScheduledOptimizer(each, method.model.parameters(), compute_cosine_factor, method.get_slow_parameters())
            for each, method in ((config, self), (teacher_config, self.teacher))
        ]

    def load_batch(self, step: int) -> Batch:
        batch = super().load_batch(step)
        source_count = max(
            2 * distributed.get_world_size(), self.schedule.batch_size // _TARGET_IMAGES_PER_SOURCE_IMAGE
        )
        strong_images = augment_strongly(batch["target_images"], self.settings.cutout_fraction)
        return {
            "source_images": batch["source_images"][:source_count],
            "source_labels": batch["source_labels"][:source_count],
            "plain_images": self.draw(self.target, step, "none")[1],
            "strong_images": strong_images,
            **self.load_attack_inputs(strong_images, step),
        }

    def update(self, batch: Batch, phase: Hashable, optimizers: list[ScheduledOptimizer]) -> Scalars:
        student_optimizer, teacher_optimizer = optimizers
        views = [batch["source_images"], batch["plain_images"], batch["strong_images"]]
        source, plain, strong = self.teacher.embed(torch.cat(views))[1].split([len(view) for view in views])
        probabilities = plain.detach().softmax(dim=1)
        confidences, labels = probabilities.max(dim=1)

        previous_source_loss = self._measure_source_loss(batch)
        _, logits = self.embed(self.attack(batch["strong_images"], labels, self.config.attack, batch))
        scalars = self.minimize({"loss/adversarial": F.cross_entropy(logits, labels)}, student_optimizer)
        feedback = self._measure_source_loss(batch) - previous_source_loss

        consistency_losses = F.cross_entropy(strong, probabilities, reduction="none")
        teacher_losses = {
            "loss/source": F.cross_entropy(source, batch["source_labels"]),
            "loss/consistency": ((confidences >= self.settings.threshold) * consistency_losses).mean(),
            "loss/feedback": feedback * F.cross_entropy(strong, strong.argmax(dim=1)),
        }
        return scalars | rename_teacher_scalars(self.teacher.minimize(teacher_losses, teacher_optimizer))

    def _measure_source_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad(), self.freeze_batch_norm_stats():
            return F.cross_entropy(self.embed(batch["source_images"])[1], batch["source_labels"])
