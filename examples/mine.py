"""Adversarial self-training on the model's own confident predictions."""

import torch
from torch.nn import functional as F

from robustcore.config import Config, UnitInterval
from robustcore.custom import CustomMethod

DISPLAY_NAME = "Self-training"


class Settings(Config):
    threshold_scale: UnitInterval = 1.0  # The confidence threshold, as a fraction of the median confidence.


class ConfidentSelfTraining(CustomMethod):
    def prepare(self):
        # Buffers and parameters are checkpointed, so the run resumes exactly.
        self.register_buffer("labels", torch.zeros(len(self.target), dtype=torch.long))
        self.register_buffer("confident", torch.zeros(len(self.target)))

    def before_step(self, step):
        if step % self.schedule.steps_per_epoch == 0:
            _, logits = self.frozen().embed_all(self.target)
            confidence, self.labels = logits.softmax(dim=1).max(dim=1)
            threshold = self.config.settings.threshold_scale * confidence.median()
            self.confident = (confidence >= threshold).float()

    def forward(self, step):
        indices, images = self.draw(self.target, step, self.config.augmentation)
        labels = self.labels[indices]
        _, logits = self.embed(self.attack(images, labels, self.config.attack))
        losses = F.cross_entropy(logits, labels, reduction="none")
        return {"loss/self_training": (self.confident[indices] * losses).mean()}
