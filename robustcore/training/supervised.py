"""Training on labels: standard, or adversarial (Madry et al., ICLR 2018)."""

from collections.abc import Hashable

from torch import Tensor
from torch.nn import functional as F

from robustcore.config import SupervisedConfig
from robustcore.data.images import LabelledDataset
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.training.losses import compute_accuracy
from robustcore.training.method import Batch, Method, RunContext, Scalars


class Supervised(Method):
    def __init__(
        self, config: SupervisedConfig, run: RunContext, data: LabelledDataset, start: Classifier | None = None
    ) -> None:
        network, stored_side = config.network, data.images.pixels.shape[1]
        model = start or build_classifier(
            network.backbone, network.weights, config.head, data.classes, stored_side, network.size
        )
        super().__init__(model, config.schedule, run, config.attack)
        self.config, self.data = config, data

    def load_batch(self, step: int) -> Batch:
        return self.load_labelled_batch(self.data, step)

    def load_labelled_batch(self, data: LabelledDataset, step: int, stream: str = "") -> Batch:
        config = self.config
        indices, images = self.draw(data.images, step, config.augmentation, stream)
        attack_inputs = self.load_attack(images, config.attack, step, config.eps_warmup)
        return {"images": images, "labels": data.labels[indices], **attack_inputs}

    def embed_attacked(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the features and logits of the batch, attacked first if the config has an attack."""
        return self.embed(self.attack(batch["images"], batch["labels"], self.config.attack, batch))

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        return self.compute_supervised_losses(*self.embed_attacked(batch), batch["labels"])

    def compute_supervised_losses(self, features: Tensor, logits: Tensor, labels: Tensor) -> Scalars:
        return {
            "loss/cross_entropy": F.cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing),
            "accuracy/training": compute_accuracy(logits, labels),
        }
