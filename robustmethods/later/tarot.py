"""TAROT (CVPR 2025): adversarial training on an MDD teacher's labels, plus MDD on the attacked target."""

from collections.abc import Hashable
from typing import Annotated

import torch
from torch.nn import functional as F

from robustcore.config import Count, HeadShape, Number, UnitInterval
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.training.method import Batch, RunContext, Scalars
from robustcore.training.optimizers import ScheduledOptimizer
from robustmethods.later.config import LossWeight, NewStudentConfig, ReversalSettings
from robustmethods.later.method import build_student, rename_teacher_scalars
from robustmethods.later.reversal import MarginDisparity, ReversalMethod
from robustmethods.spec import SearchRange


class Settings(ReversalSettings):
    learning_rate: Annotated[Number, SearchRange(5e-4, 0.02, log=True)] = 0.005  # Of the student and of the teacher.
    random_init_scale: Number = 10.0  # Factor on the learning rate of a student without pretrained weights.
    weight_decay: Number = 5e-4
    mdd_weight: LossWeight = 1.0
    margin: Number = 4.0
    bottleneck_dim: Count = 512
    hidden_dim: Count = 1024
    dropout: UnitInterval = 0.5

    def build_head(self) -> HeadShape:
        return HeadShape(bottleneck_dim=self.bottleneck_dim, hidden_dim=self.hidden_dim, dropout=self.dropout)


class Tarot(ReversalMethod):
    """The student minimises CE(f(xt'), y) + mdd_weight * (CE(f(xs), ys) + M(xs, xt')).

    The labels y are the predictions of the teacher, which takes one MDD step before each step of the student.
    """

    batches_per_step = 3
    settings: Settings

    def __init__(
        self,
        config: NewStudentConfig,
        run: RunContext,
        teacher: Classifier,
        source: LabelledDataset,
        target: ImageDataset,
    ) -> None:
        super().__init__(config, run, build_student(config, teacher, target), source, target)
        self.settings, self.teacher = Settings(**config.settings), self.wrap_trainable_teacher(teacher)
        self.disparity = MarginDisparity(self.model.head, self.settings.margin)
        self.teacher_disparity = MarginDisparity(teacher.head, self.settings.margin)

    def build_optimizers(self) -> list[ScheduledOptimizer]:
        config = self.schedule.optimizer
        student_scale = 1 if self.model.architecture.pretrained else self.settings.random_init_scale
        parts = [(self, self.disparity, student_scale), (self.teacher, self.teacher_disparity, 1)]
        return [
            ScheduledOptimizer(
                config.copy_with(learning_rate=scale * config.learning_rate),
                [*method.model.parameters(), *disparity.parameters()],
                self.get_rate_factor,
                method.get_slow_parameters(),
            )
            for method, disparity, scale in parts
        ]

    def load_batch(self, step: int) -> Batch:
        batch = super().load_batch(step)
        return batch | self.load_attack_inputs(batch["target_images"], step)

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        images, weight = batch["target_images"], self.settings.mdd_weight
        with torch.no_grad():
            labels = self.teacher.frozen()(images).argmax(dim=1)
        attacked_images = self.attack(images, labels, self.config.attack, batch)
        # The clean target enters no loss, but it contributes to the BatchNorm statistics of the source's pass.
        outputs = self.embed(torch.cat([batch["source_images"], images]))
        source_features, source_logits = (output[: len(images)] for output in outputs)
        features, logits = self.embed(attacked_images)
        disparity = self.disparity(
            torch.cat([source_features, features]), torch.cat([source_logits, logits]), batch["ramp"]
        )
        return {
            "loss/target": F.cross_entropy(logits, labels),
            "loss/source": weight * F.cross_entropy(source_logits, batch["source_labels"]),
            "loss/disparity": weight * disparity,
        }

    def update(self, batch: Batch, phase: Hashable, optimizers: list[ScheduledOptimizer]) -> Scalars:
        student_optimizer, teacher_optimizer = optimizers
        teacher_losses = self.teacher_disparity.compute_mdd_losses(self.teacher, batch)
        teacher_scalars = rename_teacher_scalars(self.teacher.minimize(teacher_losses, teacher_optimizer))
        return super().update(batch, phase, [student_optimizer]) | teacher_scalars
