"""RAT (ICME 2023): source-free adversarial distillation of a SHOT teacher."""

from collections.abc import Hashable
from typing import Annotated

import torch
from pydantic import Field

from robustcore.config import HeadShape, Number, UnitInterval
from robustcore.data.images import ImageDataset
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.training.method import Batch, RunContext, Scalars
from robustmethods.later.config import LaterSettings, NewStudentConfig
from robustmethods.later.losses import compute_divergences
from robustmethods.later.method import LaterMethod, build_student, compute_cosine_factor
from robustmethods.spec import SearchRange


class Settings(LaterSettings):
    learning_rate: Annotated[Number, SearchRange(3e-3, 0.3, log=True)] = 0.1
    pretrained_scale: Number = 1.0
    weight_decay: Number = 5e-4
    mix_weight: Annotated[UnitInterval, SearchRange(0, 0.5)] = 0.1  # Of the teacher's logits on the attacked image.
    temperature: Annotated[Number, Field(gt=0), SearchRange(1, 50, log=True)] = 30.0

    def build_head(self) -> HeadShape:
        return HeadShape(bottleneck_dim=256, relu=False)


class Rat(LaterMethod):
    """Distil (1 - mix_weight) T(xt) + mix_weight T(xt') into S(xt'), where xt' maximises KL(pT(xt), pS(xt'))."""

    def __init__(
        self,
        config: NewStudentConfig,
        run: RunContext,
        teacher: Classifier,
        target: ImageDataset,
        start: Classifier | None = None,
    ) -> None:
        super().__init__(config, run, start or build_student(config, teacher, target))
        self.settings, self.target = Settings(**config.settings), target
        # The tuple keeps the teacher in eval mode and out of the checkpoint.
        self._teacher = (FrozenView(teacher.to(run.device), self.dtype),)

    def get_rate_factor(self, progress: float) -> float:
        return compute_cosine_factor(progress)

    def load_batch(self, step: int) -> Batch:
        _, images = self.draw(self.target, step, self.config.target_augmentation)
        return {"images": images, **self.load_attack_inputs(images, step, label_free=True)}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        (teacher,), student, temperature = self._teacher, self.frozen(), self.settings.temperature
        clean_logits = teacher(batch["images"])
        images = self.maximize_losses(
            lambda images, reference: compute_divergences(reference, student(images)),
            batch["images"],
            clean_logits,
            batch,
        )
        teacher_logits = torch.lerp(clean_logits, teacher(images), self.settings.mix_weight)
        divergences = compute_divergences(teacher_logits / temperature, self.embed(images)[1] / temperature)
        return {"loss/distillation": temperature**2 * divergences.mean()}
