"""The row `ucat-released`: target training as in the authors' code (GitHub DIAL-RPI/UCAT), not as in the paper.

docs/methods.md lists the differences. Without an attack and SAL this is the standard SRDC of that code.
"""

import copy
import math
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import distributed
from robustcore.training.method import Batch, Method, RunContext, Scalars
from ucat import quapl
from ucat.config import ReleasedConfig
from ucat.sal import sal_loss
from ucat.srdc import SrdcLoss, compute_ramp
from ucat.target import kl_loss, list_labelling_steps


class ReleasedTraining(Method):
    thresholds: Tensor

    def __init__(
        self,
        config: ReleasedConfig,
        run: RunContext,
        source: LabelledDataset,
        target: ImageDataset,
        generator: Classifier | None = None,
    ) -> None:
        network, class_count = config.network, len(source.classes)
        initial = build_classifier(
            network.backbone, network.weights, "linear", source.classes, source.images.pixels.shape[1], network.size
        )
        architecture = initial.architecture.copy_with(mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))  # No normalisation.
        model = Classifier(architecture.copy_with(head=config.head), initial.backbone)
        super().__init__(model, config.schedule, run, config.attack)
        self.config, self.source, self.target = config, source, target
        # Shares the model's backbone and returns its features. The tuple keeps it out of the state dict.
        self._encoder = (Classifier(architecture, model.backbone).to(run.device),)
        self.srdc = SrdcLoss(config.srdc, class_count, initial.feature_dim, len(target))
        self.hidden_srdc = SrdcLoss(config.srdc, class_count, model.feature_dim, len(target))
        # The generator is a submodule, so it is in training mode and normalises by each batch.
        self.generator = generator and copy.deepcopy(generator).to(run.device).requires_grad_(False).train()
        self.batches_per_step = 3 if config.attack else 2
        self.labelling_steps = list_labelling_steps(config.sal, config.schedule.steps) if config.sal else []
        self.register_buffer("thresholds", torch.zeros(class_count))

    def get_slow_parameters(self) -> list[nn.Parameter]:
        return [*super().get_slow_parameters(), self.srdc.centres, self.hidden_srdc.centres]

    def get_rate_factor(self, progress: float) -> float:
        return super().get_rate_factor(self._round_to_epoch(progress))

    def before_step(self, step: int) -> None:
        if self.generator and self.config.sal and step in self.labelling_steps:
            if step:
                self.generator.load_state_dict(self.model.state_dict())
            probabilities = quapl.predict_with_batch_statistics(self.generator, self.source.images)
            self.thresholds.copy_(quapl.choose_thresholds(probabilities, self.source, self.config.sal.pseudo_labels))
        if step % self.schedule.steps_per_epoch == 0:
            self._cluster(is_first_epoch=step == 0)

    def load_batch(self, step: int) -> Batch:
        config = self.config
        source_indices, source_images = self.draw(self.source.images, step, config.source_augmentation, "source")
        indices, images = self.draw(self.target, step, config.target_augmentation)
        progress = self._round_to_epoch(step / self.schedule.steps)
        return {
            "images": images,
            "indices": indices,
            "source_images": source_images,
            "source_labels": self.source.labels[source_indices],
            **self.load_attack(images, config.attack, step, config.eps_warmup, label_free=True),
            **self.load_scalars(ramp=compute_ramp(progress), kmeans_weight=config.srdc.kmeans_share if progress else 1),
        }

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        config, images, source_labels = self.config, batch["images"], batch["source_labels"]
        # Source, clean and adversarial images pass separately, and each pass updates the running statistics.
        source_features, source_hidden, source_logits = self._embed_layers(batch["source_images"])
        features, hidden, logits = self._embed_layers(images)
        indices, weights = batch["indices"], (batch["ramp"], batch["kmeans_weight"])
        scalars = self.srdc((source_features, source_logits), source_labels, (features, logits), indices, *weights)
        hidden_losses = self.hidden_srdc.compute_centre_losses(
            source_hidden, source_labels, hidden, self.srdc.kmeans_labels[indices], *weights
        )
        scalars |= {f"{name}_hidden": value for name, value in hidden_losses.items()}
        if not (config.attack and config.sal and self.generator):
            return scalars

        adversarial_features, _, adversarial_logits = self._embed_layers(
            self.attack(images, None, config.attack, batch)
        )
        with torch.no_grad(), self._autocast():
            labels, valid = quapl.apply_thresholds(self.generator(images).softmax(dim=1), self.thresholds)
        anchors = source_features.detach()
        return scalars | {
            "loss/kl": config.kl_weight * kl_loss(logits, adversarial_logits),
            "loss/sal": sal_loss(
                features, adversarial_features, labels, valid, anchors, source_labels, config.sal.pairs
            ),
            "pseudo_labels/ratio": valid.float().mean(),
        }

    def _round_to_epoch(self, progress: float) -> float:
        """Round the fraction `progress` of the steps down to a whole number of epochs."""
        return math.floor(progress * self.schedule.epochs + 1e-9) / self.schedule.epochs

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def _embed_layers(self, images: Tensor) -> list[Tensor]:
        """Return the backbone's features, the hidden layer's features and the logits, in fp32."""
        (encoder,), model = self._encoder, self.model

        def embed_shard(shard: Tensor) -> Tensor:
            hidden = model.neck(features := encoder.embed(shard)[0])
            return torch.cat([features, hidden.float(), model.head(hidden).float()], dim=1)

        with self._autocast():
            outputs = distributed.map_sharded(embed_shard, images)
        return list(outputs.split([encoder.feature_dim, model.feature_dim, len(model.classes)], dim=1))

    @torch.no_grad()
    def _cluster(self, is_first_epoch: bool) -> None:
        """Run k-means on the features of both layers, in eval mode."""
        view, neck = FrozenView(self._encoder[0], self.dtype), copy.deepcopy(self.model.neck).eval()
        source_features, features = (view.embed_all(images)[0] for images in (self.source.images, self.target))
        logits = self.model.head(hidden := neck(features))
        self.srdc.cluster(source_features, self.source.labels, features, logits, is_first_epoch)
        self.hidden_srdc.cluster(neck(source_features), self.source.labels, hidden, logits, is_first_epoch)
