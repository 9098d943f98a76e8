"""The student: adversarial training on the teacher's labels.

A few attack iterations from a random start leave weaknesses that APGD finds. The student therefore cycles through a
pool of batches, and each visit continues the attack of the previous one (after Zheng et al., CVPR 2020). Unlike one
stored perturbation for every image, the pool allows any augmentation and does not grow with the data set.

With a constant step size, a long run learns to mask its gradients. The attack therefore uses momentum (Dong et al.,
CVPR 2018) and a random step size for each image and iteration, and its result gets a little uniform noise.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.attacks import objectives, pgd
from robustcore.attacks.norms import BALLS
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import distributed
from robustcore.training.losses import compute_accuracy
from robustcore.training.method import Batch, RunContext, Scalars
from robustmethods.tuned.config import StudentConfig
from robustmethods.tuned.labelled import sample_labelled_batch
from robustmethods.tuned.one_cycle import OneCycle

_MAX_BYTE = 255


class Student(OneCycle):
    pool: Tensor  # [slot, clean or adversarial, image, row, column, channel] bytes
    pool_labels: Tensor
    pool_momentum: Tensor

    def __init__(
        self,
        config: StudentConfig,
        run: RunContext,
        target: ImageDataset,
        teacher: Classifier,
        as_taught: ImageDataset,
        start: Classifier | None = None,
        labelled: LabelledDataset | None = None,
    ) -> None:
        """`as_taught` is the target at the teacher's image size."""
        network, classes, search = config.network, teacher.architecture.classes, config.search
        sizes = target.pixels.shape[1], target.size, config.input_size and network.size
        model = start or build_classifier(network.backbone, network.weights, "linear", classes, *sizes)
        super().__init__(model, config.schedule, run, config.attack)
        self.config, self.target, self.labelled = config, target, labelled
        self.labels = FrozenView(teacher.to(run.device), self.dtype).predict_all(as_taught)
        eps = search.eps_scale * config.attack.eps
        self.training_attack = config.attack.copy_with(eps=eps, step_size=search.step_scale * eps)
        shape = (search.pool, 2, config.schedule.batch_size, target.size, target.size, 3)
        self.register_buffer("pool", torch.zeros(shape, dtype=torch.uint8))
        self.register_buffer("pool_momentum", torch.zeros_like(self.pool[:, 0], dtype=torch.bfloat16))
        self.register_buffer("pool_labels", torch.zeros(search.pool, config.schedule.batch_size, dtype=torch.long))

    def _is_new_batch(self, step: int) -> bool:
        """Whether this step replaces its slot's batch. Slots are staggered, so that few are new at the same time."""
        rotation_index, slot = divmod(step, self.config.search.pool)
        return rotation_index == 0 or (rotation_index + slot) % self.config.search.visits == 0

    def get_phase(self, step: int) -> int:
        """Return the number of attack iterations."""
        return self.config.search.first_steps if self._is_new_batch(step) else self.config.search.steps

    def load_batch(self, step: int) -> Batch:
        search = self.config.search
        rotation_index, slot = divmod(step, search.pool)
        stored = self.pool[slot].permute(0, 1, 4, 2, 3)
        attack = self.training_attack.apply_warmup(step, search.warmup * self.schedule.steps)
        if self._is_new_batch(step):
            # Each slot has its own stream of batches, which covers every image before any repeats.
            batch_index = (rotation_index + slot) // search.visits
            indices, images = self.draw(self.target, batch_index, self.config.augmentation, str(slot))
            labels = self.labels[indices]
            if self.labelled:
                known = sample_labelled_batch(self.labelled, len(self.target), len(images), self.config.augmentation)
                images[: len(known[1])], labels[: len(known[1])] = known
            stored[0], self.pool_labels[slot] = images.mul(_MAX_BYTE).round_(), labels
            self.pool_momentum[slot].zero_()
            offset = pgd.sample_uniform_offset(images, attack.eps, attack.norm)
        else:
            images, last_adversarial = stored.float().div_(_MAX_BYTE)
            offset = last_adversarial - images
        return {
            "images": images,
            "offset": offset,
            "labels": self.pool_labels[slot],
            "momentum": self.pool_momentum[slot].permute(0, 3, 1, 2).clone(),
            "slot": torch.full((1,), slot, device=self.device),
            **self.load_scalars(eps=attack.eps, step_size=attack.step_size, jitter=search.jitter * attack.eps),
        }

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        assert isinstance(phase, int)
        adversarial, momentum = self.run_search(batch, phase)
        pixels = adversarial.mul(_MAX_BYTE).round_().byte()
        self.pool[:, 1].index_copy_(0, batch["slot"], pixels.permute(0, 2, 3, 1)[None])
        self.pool_momentum.index_copy_(0, batch["slot"], momentum.permute(0, 2, 3, 1)[None])
        if self.config.search.jitter:
            noise = pgd.sample_uniform_offset(adversarial, batch["jitter"], self.config.attack.norm)
            adversarial = adversarial.add_(noise).clamp_(0, 1)
        logits, labels = self.embed(adversarial)[1], batch["labels"]
        return {
            "loss/cross_entropy": F.cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing),
            "accuracy/pseudo_labels": compute_accuracy(logits, labels),
        }

    def run_search(self, batch: Batch, iteration_count: int) -> tuple[Tensor, Tensor]:
        """Continue the attack from the batch's `offset`, and return the adversarial images and the new momentum."""
        search, view, momentum = self.config.search, self.frozen(), batch["momentum"].clone()
        step_scales = search.step_spread ** -torch.rand(len(momentum), iteration_count, 1, 1, 1, device=self.device)

        def attack_shard(images: Tensor, offset: Tensor, labels: Tensor, momentum: Tensor, scales: Tensor) -> Tensor:
            ball = BALLS[self.config.attack.norm].build(images, batch["eps"])
            remaining_scales = iter(scales.unbind(1))

            def compute_direction(gradient: Tensor) -> Tensor:
                magnitude = gradient.abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min_(1e-20)
                momentum.copy_(gradient.div_(magnitude).add_(momentum, alpha=search.momentum))
                return ball.compute_direction(gradient).mul_(next(remaining_scales))

            objective = pgd.bind_labels(objectives.differentiate_log_odds, labels)
            return pgd.run_pgd(
                view, images + offset, ball, objective, batch["step_size"], iteration_count, compute_direction
            )

        inputs = batch["images"], batch["offset"], batch["labels"], momentum, step_scales
        adversarial = distributed.map_sharded(attack_shard, *inputs)
        # Each rank has updated the momentum of its own shard only.
        return adversarial, distributed.map_sharded(Tensor.float, momentum).to(momentum.dtype)
