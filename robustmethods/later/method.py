"""The base classes of the later methods."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robustcore.attacks import pgd
from robustcore.attacks.norms import BALLS
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.runtime import distributed
from robustcore.training import memory
from robustcore.training.method import Batch, Method, RunContext, Scalars
from robustmethods.later.config import LaterConfig, NewStudentConfig


class LaterMethod(Method):
    def __init__(self, config: LaterConfig, run: RunContext, model: Classifier) -> None:
        super().__init__(model, config.schedule, run, config.attack)
        self.config = config

    def load_attack_inputs(self, images: Tensor, step: int, label_free: bool = False) -> Batch:
        return self.load_attack(images, self.config.attack, step, self.config.eps_warmup, label_free)

    def maximize_losses(
        self, compute_losses: Callable[[Tensor, Tensor], Tensor], images: Tensor, reference: Tensor, batch: Batch
    ) -> Tensor:
        """Return adversarial images that maximise the [N] values of `compute_losses(images, reference)`."""
        attack = self.config.attack
        assert attack is not None

        def attack_shard(images: Tensor, offset: Tensor, reference: Tensor) -> Tensor:
            return pgd.run_pgd(
                lambda iterate: compute_losses(iterate, reference),
                images + offset,
                BALLS[attack.norm].build(images, batch["eps"]),
                torch.ones_like,
                batch["step_size"],
                attack.steps,
            )

        return distributed.map_sharded(attack_shard, images, batch["offset"], reference)

    def wrap_trainable_teacher(self, teacher: Classifier) -> Method:
        """Return a method that gives `teacher` its own `embed`, `frozen` and `minimize`."""
        method = Method(teacher, self.schedule, RunContext(self.seed, self.device), None)
        if self.schedule.compute.checkpoint_activations:
            memory.enable_activation_checkpointing(method)
        return method


class TwoDomainMethod(LaterMethod):
    """Each step reads one labelled source batch and one unlabelled target batch."""

    batches_per_step = 2

    def __init__(
        self, config: LaterConfig, run: RunContext, start: Classifier, source: LabelledDataset, target: ImageDataset
    ) -> None:
        super().__init__(config, run, start)
        self.source, self.target = source, target
        self.prepare()

    def prepare(self) -> None:
        """Read the settings, and create modules and buffers."""

    def load_batch(self, step: int) -> Batch:
        source_indices, source_images = self.draw(self.source.images, step, self.config.source_augmentation, "source")
        target_indices, target_images = self.draw(self.target, step, self.config.target_augmentation)
        return {
            "source_images": source_images,
            "source_labels": self.source.labels[source_indices],
            "target_images": target_images,
            "target_indices": target_indices,
        }


def build_student(config: NewStudentConfig, teacher: Classifier, target: ImageDataset) -> Classifier:
    network, classes = config.network, teacher.architecture.classes
    return build_classifier(
        network.backbone, network.weights, config.head, classes, target.pixels.shape[1], network.size
    )


def compute_cosine_factor(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def rename_teacher_scalars(scalars: Scalars) -> Scalars:
    """Log the teacher's losses apart from the student's: `loss/total` becomes `teacher/total`."""
    return {name.replace("loss/", "teacher/"): value for name, value in scalars.items()}
