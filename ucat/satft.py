"""The SATFT baseline: adversarial fine-tuning of an adapted model on its own pseudo-labels."""

from collections.abc import Hashable

from torch.nn import functional as F

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.errors import TrainingError
from robustcore.models.classifier import Classifier
from robustcore.training.method import Batch, RunContext, Scalars
from robustcore.training.supervised import Supervised
from ucat import quapl
from ucat.config import FinetuneConfig

_SOURCE_PREFIX = "source/"


class Finetuning(Supervised):
    """With `source`, the "+src" rows: each step also trains on an attacked source batch."""

    def __init__(
        self,
        config: FinetuneConfig,
        run: RunContext,
        start: Classifier,
        target: ImageDataset,
        calibration: LabelledDataset,
        source: LabelledDataset | None = None,
    ) -> None:
        super().__init__(config, run, calibration, start)
        labels, valid = quapl.assign_pseudo_labels(self.frozen(), target, calibration, config.pseudo_labels)
        if not valid.any():
            raise TrainingError("No target image passed the pseudo-label threshold. Increase ucat.source.epochs.")
        self.data = LabelledDataset(target.select(valid.cpu()), labels[valid], calibration.classes)
        self.valid_fraction, self.source = valid.float().mean(), source
        self.batches_per_step = 2 if source else 1

    def load_batch(self, step: int) -> Batch:
        source = self.load_labelled_batch(self.source, step, "source") if self.source else {}
        return {_SOURCE_PREFIX + name: tensor for name, tensor in source.items()} | super().load_batch(step)

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        scalars = {"pseudo_labels/ratio": self.valid_fraction}
        if self.source:
            source = {name: batch[_SOURCE_PREFIX + name] for name in batch if _SOURCE_PREFIX + name in batch}
            with self.freeze_batch_norm_stats():
                scalars["loss/source"] = F.cross_entropy(self.embed_attacked(source)[1], source["labels"])
        return scalars | super().compute_losses(batch, phase)
