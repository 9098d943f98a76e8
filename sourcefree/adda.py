"""The ADDA baseline's adaptation: the only job of this paper that reads source images."""

from collections.abc import Hashable

import torch

from robustcore.data.images import ImageDataset
from robustcore.models.classifier import Classifier
from robustcore.training.adda import AddaLoss
from robustcore.training.method import Batch, Method, RunContext, Scalars
from sourcefree.config import AddaConfig


class AddaAdaptation(Method):
    def __init__(
        self, config: AddaConfig, run: RunContext, start: Classifier, source: ImageDataset, target: ImageDataset
    ) -> None:
        super().__init__(start, config.schedule, run, None)
        self.config, self.target = config, target
        start.head.requires_grad_(False)
        self.source_features = self.frozen().embed_all(source)[0]
        self.adda = AddaLoss(config.adda, start.feature_dim)

    def load_batch(self, step: int) -> Batch:
        _, images = self.draw(self.target, step, self.config.augmentation)
        source_indices = torch.randint(len(self.source_features), (len(images),), device=self.device)
        return {"images": images, "source_features": self.source_features[source_indices]}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        return self.adda(batch["source_features"], self.embed(batch["images"])[0])
