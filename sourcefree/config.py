"""The source-free method's settings, and the config of each of its stages. Imports no torch."""

import operator
from typing import Literal

from pydantic import Field

from robustcore.config import (
    Adda,
    Attack,
    Augmentation,
    Budget,
    Config,
    Network,
    Number,
    Optimizer,
    PairLoss,
    Schedule,
    UnitInterval,
)

# Origin of the pseudo-labels. `own`: the model's centroids, recomputed each epoch. `centroids`, `predictions`: computed
# once from a teacher. `oracle`: the true labels, corrupted until their accuracy is `oracle_accuracy`.
Labels = Literal["own", "centroids", "predictions", "oracle", "none"]


class Weights(Config):
    entropy: Number
    diversity: Number  # alpha
    pseudo_label: Number  # beta


class SourceFreeSettings(Config):
    """The `sourcefree` block of params.yaml."""

    network: Network
    robust_weights: str
    attack: Attack
    optimizer: Optimizer
    robust_pretrained_scale: Number
    source: Budget
    robust_source: Budget
    target: Budget
    robust_target: Budget
    augmentation: Augmentation
    eps_warmup: UnitInterval
    label_smoothing: UnitInterval
    weights: Weights
    pairs: PairLoss  # pairs.weight is gamma.
    adda: Adda
    uneven_classes: bool


class AdaptationConfig(Config):
    schedule: Schedule
    augmentation: Augmentation
    attack: Attack | None
    eps_warmup: UnitInterval
    weights: Weights
    pairs: PairLoss | None
    labels: Labels
    oracle_accuracy: UnitInterval | None = None
    # False is the paper's method, and is omitted from the job's key.
    uneven_classes: bool = Field(default=False, exclude_if=operator.not_)


class AddaConfig(Config):
    schedule: Schedule
    augmentation: Augmentation
    adda: Adda
