"""The settings of the row `certified`, and the config of its student. Imports no torch."""

from typing import Annotated

from pydantic import Field

from robustcore.config import Augmentation, Budget, Config, Count, Network, Number, Schedule, Threat, UnitInterval
from robustmethods.spec import SearchRange


class CertifiedSettings(Budget):
    """The `certified` block of params.yaml. The defaults are those of the `quick` profile."""

    epochs: Count = 60
    steps_per_epoch: Count | None = 100
    batch_size: Annotated[int, Field(ge=2, strict=True)] = 64
    backbone: str = "clampnet"  # Trained from random weights: the bounds of a pretrained network are far too wide.
    max_size: Annotated[int, Field(ge=16)] = 48  # The input size is the `tuned` student's, up to this value.
    learning_rate: Annotated[Number, SearchRange(0.003, 0.05, log=True)] = 0.015  # Peak learning rate of AdamW.
    weight_decay: Number = 0.01
    augmentation: Augmentation = "none"
    eps_scale: Annotated[Number, SearchRange(1, 1.3)] = 1.1  # Training epsilon over evaluation epsilon.
    clamp_scale: Number = 4 / 3  # `clampnet` clamps the pixels within this multiple of epsilon of 0 or 1.
    clean_weight: Number = 0.2  # Weight of the clean cross-entropy, which keeps the model from becoming constant.
    warmup: UnitInterval = 0.3  # Epsilon rises quadratically from 0 over this fraction of the steps.


class CertifiedConfig(Config):
    network: Network
    schedule: Schedule
    augmentation: Augmentation
    attack: Threat  # Holds the evaluation epsilon.
    eps_scale: Number
    clamp_scale: Number
    clean_weight: Number
    warmup: UnitInterval
