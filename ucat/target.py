"""Target training: Algorithm 1 and equation 6.

Without SAL this is the LFAT baseline; without the KL term too, it is standard UDA.
"""

import time
from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.config import Adda
from robustcore.data.images import ImageDataset, LabelledDataset, get_inference_batch_size
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import randomness
from robustcore.runtime.devices import to_device
from robustcore.training.adda import AddaLoss
from robustcore.training.losses import compute_accuracy
from robustcore.training.method import Batch, Method, RunContext, Scalars
from ucat import quapl
from ucat.config import Sal, Srdc, TargetConfig
from ucat.sal import BalancedSampler, sal_loss
from ucat.srdc import SrdcLoss, compute_ramp


def kl_loss(clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    """The label-free term, KL(clean, adversarial), with a gradient through both sides."""
    return F.kl_div(
        adversarial_logits.log_softmax(dim=1), clean_logits.log_softmax(dim=1), reduction="batchmean", log_target=True
    )


def list_labelling_steps(config: Sal, steps: int) -> list[int]:
    """Return the steps before which the model in training becomes the label generator."""
    interval = max(1, round(config.relabel_every * steps)) if config.relabel_every else steps
    return [0, *range(round(config.switch_at * steps), steps, interval)]


class TargetTraining(Method):
    pseudo_labels: Tensor
    valid: Tensor
    labelling_seconds: Tensor

    def __init__(
        self,
        config: TargetConfig,
        run: RunContext,
        start: Classifier,
        source: LabelledDataset,
        target: ImageDataset,
        calibration: LabelledDataset | None = None,
        generator: Classifier | None = None,
    ) -> None:
        super().__init__(start, config.schedule, run, config.attack)
        self.config, self.source, self.target, self.calibration = config, source, target, calibration
        self.sampler = BalancedSampler(source.labels, config.schedule.batch_size)
        self.batches_per_step = 1 + (config.attack is not None) + isinstance(config.uda, Srdc)
        self.srdc = self.adda = None
        if isinstance(config.uda, Srdc):
            self.srdc = SrdcLoss(config.uda, len(source.classes), start.feature_dim, len(target))
        if isinstance(config.uda, Adda):
            self.adda = AddaLoss(config.uda, start.feature_dim)
            start.head.requires_grad_(False)  # ADDA keeps the source classifier.
        # The source model is frozen, so its features are computed once, before the first update.
        has_adversarial_anchors = config.sal is not None and config.sal.anchors == "adversarial"
        if config.sal or self.adda:
            self.source_features = self.frozen().embed_all(source.images)[0]
            self.source_anchors = (
                self._compute_adversarial_anchors() if has_adversarial_anchors else self.source_features
            )
        # The tuple keeps the first label generator out of the state dict.
        self.first_generator = (FrozenView(generator.to(run.device)) if generator else self.frozen(),)
        self.labelling_steps = list_labelling_steps(config.sal, config.schedule.steps) if config.sal else []
        self.register_buffer("pseudo_labels", torch.zeros(len(target), dtype=torch.long))
        self.register_buffer("valid", torch.zeros(len(target), dtype=torch.bool))
        self.register_buffer("labelling_seconds", torch.zeros(()))

    def get_slow_parameters(self) -> list[nn.Parameter]:
        return super().get_slow_parameters() + ([self.srdc.centres] if self.srdc else [])

    def before_step(self, step: int) -> None:
        if self.config.sal and self.calibration and step in self.labelling_steps:  # Algorithm 1, lines 3-4, 15-16
            start_time = time.perf_counter()
            generator = self.first_generator[0] if step == 0 else self.frozen()
            labels, valid = quapl.assign_pseudo_labels(
                generator, self.target, self.calibration, self.config.sal.pseudo_labels
            )
            self.pseudo_labels.copy_(labels)
            self.valid.copy_(valid)
            self.labelling_seconds += time.perf_counter() - start_time
        if self.srdc and step % self.schedule.steps_per_epoch == 0:
            view = self.frozen()
            source_features = view.embed_all(self.source.images)[0]
            self.srdc.cluster(
                source_features, self.source.labels, *view.embed_all(self.target), is_first_epoch=step == 0
            )

    def load_batch(self, step: int) -> Batch:
        config, schedule = self.config, self.schedule
        source_rows = self.sampler.draw()
        source_indices = to_device(source_rows, self.device)
        indices, images = self.draw(self.target, step, config.target_augmentation)
        batch = {"images": images, "indices": indices, "source_indices": source_indices}
        batch |= self.load_attack(images, config.attack, step, config.eps_warmup, label_free=True)
        if self.srdc:
            batch["source_images"] = self.source.images.batch(source_rows, self.device, config.source_augmentation)
            kmeans_weight = 1 if step < schedule.steps_per_epoch else self.srdc.config.kmeans_share
            batch |= self.load_scalars(ramp=compute_ramp(step / schedule.steps), kmeans_weight=kmeans_weight)
        return batch

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        config, images = self.config, batch["images"]
        indices, source_indices = batch["indices"], batch["source_indices"]
        source_labels = self.source.labels[source_indices]
        if config.attack:
            # Clean and adversarial images share one pass. In a batch of their own, adversarial images would get
            # BatchNorm statistics that differ from those of the attack and of evaluation.
            outputs = self.embed(torch.cat([images, self.attack(images, None, config.attack, batch)]))
            (features, adversarial_features), (logits, adversarial_logits) = (output.chunk(2) for output in outputs)
        else:
            features, logits = self.embed(images)

        scalars: Scalars = {}
        if self.srdc:
            with self.freeze_batch_norm_stats():  # Only target batches update the running statistics.
                source = self.embed(batch["source_images"])
            target = features, logits
            scalars |= self.srdc(source, source_labels, target, indices, batch["ramp"], batch["kmeans_weight"])
        if self.adda:
            scalars |= self.adda(self.source_features[source_indices], features)
        if config.attack is None:
            return scalars

        scalars["loss/kl"] = config.kl_weight * kl_loss(logits, adversarial_logits)
        scalars["accuracy/unchanged_by_attack"] = compute_accuracy(adversarial_logits, logits.argmax(dim=1))
        if config.sal:
            labels, valid = self.pseudo_labels[indices], self.valid[indices]
            anchors = self.source_anchors[source_indices]
            scalars["loss/sal"] = sal_loss(
                features, adversarial_features, labels, valid, anchors, source_labels, config.sal.pairs
            )
            scalars["pseudo_labels/ratio"] = self.valid.float().mean()
            scalars["pseudo_labels/seconds"] = self.labelling_seconds
            scalars["accuracy/pseudo_labels"] = compute_accuracy(logits, labels)
        return scalars

    def _compute_adversarial_anchors(self) -> Tensor:
        """Return the features of source images under PGD, for the ablation of Table V."""
        randomness.reseed(self.device, self.seed, "anchors")
        view, images = self.frozen(), self.source.images
        anchors = torch.empty_like(self.source_features)
        for rows in torch.arange(len(images)).split(get_inference_batch_size(images.size, self.device)):
            attacked = self.attack(images.batch(rows, self.device), self.source.labels[rows], self.config.attack)
            anchors[rows] = view.embed(attacked)[0]
        return anchors
