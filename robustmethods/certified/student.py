"""Interval-bound training on the teacher's labels.

A layer widens an interval by the L1 norm of its weights, and BatchNorm divides by about their L2 norm. Tight bounds
therefore need sparse weights, whatever their scale: the weights start sparse, and small weights take small steps.
"""

import math
from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.attacks import bounds
from robustcore.data.images import ImageDataset
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import distributed
from robustcore.training.losses import compute_accuracy
from robustcore.training.method import Batch, RunContext, Scalars
from robustcore.training.optimizers import ScheduledOptimizer
from robustmethods.certified.config import CertifiedConfig
from robustmethods.tuned.one_cycle import OneCycle

_INITIAL_NONZERO_COUNT = 8  # Weights of each unit that do not start at 0.
_WEIGHT_SCALE = 0.2  # Their standard deviation, and the magnitude at which a weight takes about AdamW's full step.
_MIN_STEP_FACTOR = 0.05  # The factor on the step of a weight that is 0.
_MAX_CLAMP_MARGIN = 0.45  # At 0.5 the clamped image would be constant.


class CertifiedStudent(OneCycle):
    """Minimises the cross-entropy of the worst-case logits, an upper bound on that of any adversarial image."""

    batches_per_step = 3  # The clean images, and the centres and radii of the intervals.

    def __init__(
        self,
        config: CertifiedConfig,
        run: RunContext,
        target: ImageDataset,
        teacher: Classifier,
        as_taught: ImageDataset,
    ) -> None:
        """`as_taught` is the target at the teacher's image size."""
        model = _build_model(config, teacher.architecture.classes, target.pixels.shape[1])
        super().__init__(model, config.schedule, run, config.attack)
        self.config, self.target = config, target
        self.labels = FrozenView(teacher.to(run.device), self.dtype).predict_all(as_taught)

    def load_batch(self, step: int) -> Batch:
        config = self.config
        indices, images = self.draw(self.target, step, config.augmentation)
        warmup_fraction = min(1, (step + 1) / max(1, config.warmup * self.schedule.steps))
        eps = warmup_fraction**2 * config.eps_scale * config.attack.eps
        return {"images": images, "labels": self.labels[indices], **self.load_scalars(eps=eps)}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        def bound_shard(images: Tensor, labels: Tensor) -> Tensor:
            return torch.cat(bounds.compute_worst_case_logits(self.model, images, labels, batch["eps"]), dim=1)

        labels = batch["labels"]
        logits, worst_case_logits = distributed.map_sharded(bound_shard, batch["images"], labels).chunk(2, dim=1)
        worst_case_loss = F.cross_entropy(worst_case_logits, labels)
        # The bounds of an untrained network give losses in the thousands, whose gradients would inflate Adam's
        # second moments for the rest of the run. Any loss above that of chance is therefore scaled down to it.
        divisor = (worst_case_loss.detach() / math.log(logits.shape[1])).clamp_min(1)
        return {
            "loss/worst_case": worst_case_loss / divisor,
            "loss/clean": self.config.clean_weight * F.cross_entropy(logits, labels),
            "bounds/cross_entropy": worst_case_loss,
            "accuracy/pseudo_labels": compute_accuracy(logits, labels),
            "accuracy/certified": compute_accuracy(worst_case_logits, labels),
        }

    def update(self, batch: Batch, phase: Hashable, optimizers: list[ScheduledOptimizer]) -> Scalars:
        """Scale each weight's step by the square root of its magnitude. AdamW's equal steps would make all dense."""
        previous_values = {weight: weight.detach().clone() for weight in _list_weights(self.model)}
        scalars = super().update(batch, phase, optimizers)
        with torch.no_grad():
            for weight, previous in previous_values.items():
                step_factors = previous.abs().div_(_WEIGHT_SCALE).add_(_MIN_STEP_FACTOR**2).sqrt_()
                torch.lerp(previous, weight, step_factors, out=weight)
        return scalars


def _build_model(config: CertifiedConfig, classes: tuple[str, ...], resize: int) -> Classifier:
    network = config.network
    model = build_classifier(network.backbone, network.weights, "linear", classes, resize, network.size)
    if network.backbone == "clampnet":
        # Normalisation maps [margin, 1 - margin] to the range of the clamp. If margin >= eps, then no perturbation of a
        # black or white pixel reaches the first convolution.
        margin = min(config.clamp_scale * config.attack.eps, _MAX_CLAMP_MARGIN)
        model = Classifier(model.architecture.copy_with(std=(0.5 - margin,) * 3), model.backbone)
    for weight in _list_weights(model) if network.weights == "none" else ():
        is_nonzero = torch.rand(weight.shape).flatten(1).argsort(dim=1) < _INITIAL_NONZERO_COUNT
        weight.detach().normal_(std=_WEIGHT_SCALE).mul_(is_nonzero.view(weight.shape))
    return model


def _list_weights(model: Classifier) -> list[Tensor]:
    """Return the weights of the backbone's convolutions and linear layers."""
    return [layer.weight for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
