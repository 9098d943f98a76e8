"""The base class of all training methods, and the step contract that the loop calls."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from robustcore.attacks import pgd
from robustcore.config import Attack, Augmentation, Schedule, Threat
from robustcore.data.images import ImageDataset
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import BATCH_NORM_TYPES, FrozenView
from robustcore.runtime import devices, distributed, randomness
from robustcore.training.optimizers import ScheduledOptimizer
from robustcore.training.precision import choose_training_dtype

Batch = dict[str, Tensor]
Scalars = dict[str, Tensor]


@dataclass(frozen=True)
class RunContext:
    seed: int
    device: torch.device
    checkpoint_directory: Path | None = None  # Where an evaluation may save its progress.


class Method(nn.Module):
    """A model with its training step. Subclasses define `load_batch` and `compute_losses`.

    Each step calls `before_step`, `get_phase`, `load_batch` and `update`. On a GPU, `update` is captured as one CUDA
    graph for each phase and then replayed. It must therefore take everything that varies between the steps of a phase
    from the batch or from buffers, never read a tensor's value on the host, and leave the batch unmodified.

    The loop checkpoints `state_dict()`, so state that changes in training belongs in parameters and buffers.
    """

    batches_per_step = 1  # The number of batches that pass through the model with weight gradients.
    supports_graphs = True

    def __init__(self, model: Classifier, schedule: Schedule, run: RunContext, threat: Threat | None) -> None:
        super().__init__()
        self.schedule, self.seed, self.device = schedule, run.seed, run.device
        self.model = model.to(run.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model.threat = threat
        self.dtype = choose_training_dtype(model, schedule.compute.precision, run.device)
        self.execution_info: dict[str, object] = {}  # How the steps ran; stored in the job's record.
        self._view = (FrozenView(model, self.dtype, fused=True),)  # The tuple keeps it out of the state dict.

    def build_optimizers(self) -> list[ScheduledOptimizer]:
        config = self.schedule.optimizer
        return [ScheduledOptimizer(config, self.parameters(), self.get_rate_factor, self.get_slow_parameters())]

    def get_rate_factor(self, progress: float) -> float:
        """Return the factor on the learning rate when the fraction `progress` of the steps is complete."""
        return float((1 + 10 * progress) ** -self.schedule.optimizer.decay_power)

    def get_slow_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that train at the reduced rate of pretrained layers."""
        return list(self.model.backbone.parameters()) if self.model.architecture.pretrained else []

    def before_step(self, step: int) -> None:
        """Do work on whole data sets, such as clustering at the start of an epoch. Write buffers in place."""

    def get_phase(self, step: int) -> Hashable:
        """Return a value that is equal for all steps on which `update` runs the same operators."""
        return None

    def load_batch(self, step: int) -> Batch:
        """Return this step's inputs on the device, with scheduled values as 0-dim tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define load_batch(step)")

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        """Return named scalars. All are logged, and the sum of those named `loss/...` is minimised."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_losses(batch, phase)")

    def update(self, batch: Batch, phase: Hashable, optimizers: list[ScheduledOptimizer]) -> Scalars:
        """Take one optimiser step, and return the scalars to log, including `loss/total`."""
        (optimizer,) = optimizers
        return self.minimize(self.compute_losses(batch, phase), optimizer)

    def minimize(self, scalars: Scalars, optimizer: ScheduledOptimizer) -> Scalars:
        """Step `optimizer` on the sum of the scalars named `loss/...`, and return them with that sum."""
        total = torch.stack([value for name, value in scalars.items() if name.startswith("loss/")]).sum()
        # Recomputed activations must not update the BatchNorm statistics a second time.
        with self.freeze_batch_norm_stats() if self.schedule.compute.checkpoint_activations else nullcontext():
            optimizer.minimize(total)
        return scalars | {"loss/total": total}

    def draw(
        self, data: ImageDataset, step: int, augmentation: Augmentation, stream: str = ""
    ) -> tuple[Tensor, Tensor]:
        """Return the indices and images of this step's batch, on the device. Each `stream` has its own order."""
        seed = randomness.derive_seed(self.seed, stream)
        indices = randomness.sample_batch_indices(len(data), self.schedule.batch_size, step, seed)
        return devices.to_device(indices, self.device), data.batch(indices, self.device, augmentation)

    def load_scalars(self, **values: float) -> Batch:
        return {name: torch.full((), float(value), device=self.device) for name, value in values.items()}

    def load_attack(
        self, images: Tensor, attack: Attack | None, step: int, warmup: float, label_free: bool = False
    ) -> Batch:
        """Return the batch entries that `attack` reads. Epsilon rises from 0 over the fraction `warmup` of the run."""
        if attack is None:
            return {}
        attack = attack.apply_warmup(step, warmup * self.schedule.steps)
        offset = pgd.sample_start_offset(images, attack, label_free)
        return {"offset": offset, **self.load_scalars(eps=attack.eps, step_size=attack.step_size)}

    def attack(
        self, images: Tensor, labels: Tensor | None, attack: Attack | None, batch: Batch | None = None
    ) -> Tensor:
        """Return adversarial images: from the KL attack if `labels` is None, and `images` if `attack` is None.

        With a `batch` that holds the entries of `load_attack`, those give epsilon, step size and random start.
        """
        if attack is None:
            return images
        if batch is None:
            if not images.is_cuda:  # On a GPU the check would synchronise.
                pgd.check_pixel_range(images)
            batch = self.load_attack(images, attack, 0, 0, label_free=labels is None)
        return pgd.run_training_attack(
            self.frozen(), images, labels, attack, batch["offset"], batch["eps"], batch["step_size"]
        )

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 features and logits, computed in training mode and in the training precision."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            if distributed.get_world_size() == 1:
                return self.model.embed(images)
            outputs = distributed.map_sharded(lambda shard: torch.cat(self.model.embed(shard), dim=1), images)
        return outputs[:, : self.model.feature_dim], outputs[:, self.model.feature_dim :]

    def frozen(self) -> FrozenView:
        """Return the model with its current weights, in eval mode and without parameter gradients."""
        (view,) = self._view
        view.refresh()
        return view

    @contextmanager
    def freeze_batch_norm_stats(self) -> Iterator[None]:
        """Passes in this block normalise by their batch, but leave the running statistics unchanged."""
        norms = [norm for norm in self.model.modules() if isinstance(norm, BATCH_NORM_TYPES)]
        saved = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
        for norm in norms:
            norm.momentum, norm.num_batches_tracked = 0.0, None
        try:
            yield
        finally:
            for norm, state in zip(norms, saved, strict=True):
                norm.momentum, norm.num_batches_tracked = state
