"""The base class of a user's own method, which `--method FILE.py` loads. See docs/extending.md."""

from collections.abc import Hashable

import torch

from robustcore.config import CustomConfig
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import Classifier
from robustcore.training.method import Batch, Method, RunContext, Scalars


class CustomMethod(Method):
    """Starts from the protocol's robust source model, with its target budget, optimiser and attack.

    A subclass defines either `forward(step)`, which always runs eagerly, or `load_batch` and `compute_losses`,
    which a GPU replays as a CUDA graph. `source` is None under a source-free protocol.
    """

    def __init__(
        self,
        config: CustomConfig,
        run: RunContext,
        start: Classifier,
        target: ImageDataset,
        source: LabelledDataset | None = None,
    ) -> None:
        super().__init__(start, config.schedule, run, config.attack)
        self.config, self.target, self.source = config, target, source
        self.supports_graphs = type(self).load_batch is not CustomMethod.load_batch
        self.prepare()

    def prepare(self) -> None:
        """Create modules and buffers. Called once, before any checkpoint is loaded."""

    def forward(self, step: int) -> Scalars:
        raise TypeError(f"{type(self).__name__} must define forward(step), or load_batch and compute_losses")

    def load_batch(self, step: int) -> Batch:
        return {"step": torch.tensor(step)}

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        return self(int(batch["step"]))
