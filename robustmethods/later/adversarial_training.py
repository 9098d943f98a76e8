"""AT(src) and AT(tgt, pseudo), two baselines of DART: PGD training on source labels, or on a teacher's labels."""

from collections.abc import Hashable

from torch.nn import functional as F

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.training.method import Batch, RunContext, Scalars
from robustmethods.later.config import AdamSettings, LaterConfig
from robustmethods.later.method import LaterMethod


class Settings(AdamSettings):
    pass


class AdversarialTraining(LaterMethod):
    """CE(f(x'), y), on `source`, or else on `target` with the predictions of `start` as its labels."""

    is_attack_label_free = False

    def __init__(
        self,
        config: LaterConfig,
        run: RunContext,
        start: Classifier,
        source: LabelledDataset | None = None,
        target: ImageDataset | None = None,
    ) -> None:
        super().__init__(config, run, start)
        if source is not None:
            self.data, self.augmentation = source, config.source_augmentation
        else:
            assert target is not None
            self.data = LabelledDataset(target, self.frozen().predict_all(target), start.architecture.classes)
            self.augmentation = config.target_augmentation
        self.register_buffer("labels", self.data.labels.clone())  # A run keeps them if it resumes on another device.

    def load_batch(self, step: int) -> Batch:
        indices, images = self.draw(self.data.images, step, self.augmentation)
        attack_inputs = self.load_attack_inputs(images, step, self.is_attack_label_free)
        return {"images": images, "labels": self.get_buffer("labels")[indices], **attack_inputs}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        _, logits = self.embed(self.attack(batch["images"], batch["labels"], self.config.attack, batch))
        return {"loss/adversarial": F.cross_entropy(logits, batch["labels"])}
