"""UCAT's settings, and the config of each of its stages. Imports no torch."""

import operator
from typing import Literal

from pydantic import Field

from robustcore.config import (
    Adda,
    Attack,
    Augmentation,
    Budget,
    Config,
    Count,
    Network,
    Number,
    Optimizer,
    PairLoss,
    Schedule,
    SupervisedConfig,
    UnitInterval,
)


class Srdc(Config):
    kmeans_rounds: Count
    centres_from: Literal["both", "target"]  # The domains whose centroids reinitialise the learnable centres.
    kmeans_share: UnitInterval  # Weight of the k-means label in q after the first epoch.
    # If True, the similarities to the centres are divided by their sum instead of passed through a softmax.
    normalize_similarity: bool = Field(default=False, exclude_if=operator.not_)


class PseudoLabels(Config):
    threshold: Literal["quapl"] | UnitInterval
    bins: Count  # L, the number of candidate thresholds.
    # If True, the label generator normalises by each batch instead of by its running statistics.
    batch_statistics: bool = Field(default=False, exclude_if=operator.not_)


class Sal(Config):
    pairs: PairLoss
    pseudo_labels: PseudoLabels
    switch_at: UnitInterval  # Fraction of the steps after which the target model generates labels; 1 disables it.
    relabel_every: UnitInterval | None  # Interval between later label snapshots, as a fraction of the steps.
    anchors: Literal["clean", "adversarial"]


class UcatSettings(Config):
    """The `ucat` block of params.yaml."""

    network: Network
    attack: Attack
    optimizer: Optimizer
    supervised_learning_rate: Number
    source: Budget
    target: Budget
    source_augmentation: Augmentation
    target_augmentation: Augmentation
    eps_warmup: UnitInterval
    pair_reduction: Literal["balanced", "mean"]
    margin: Number
    contrast_weight: Number
    sal_weight: Number
    kl_weight: Number
    pseudo_labels: PseudoLabels
    switch_at: UnitInterval
    relabel_every: UnitInterval | None
    anchors: Literal["clean", "adversarial"]
    robust_source: bool
    first_generator: Literal["source", "standard-uda"] = "source"  # The label generator before the switch.
    srdc: Srdc
    adda: Adda


class SourceConfig(SupervisedConfig):
    contrast: PairLoss | None


class AdaptationConfig(Config):
    """The terms of equation 6, except the UDA loss. Omitting terms gives the baselines and the ablations."""

    schedule: Schedule
    source_augmentation: Augmentation
    target_augmentation: Augmentation
    attack: Attack | None
    eps_warmup: UnitInterval
    sal: Sal | None
    kl_weight: Number


class TargetConfig(AdaptationConfig):
    uda: Srdc | Adda


class ReleasedConfig(AdaptationConfig):
    """The released code's training. `attack` and `sal` are None for its label generator."""

    network: Network
    head: Literal["hidden"] = "hidden"
    srdc: Srdc


class FinetuneConfig(SupervisedConfig):
    pseudo_labels: PseudoLabels
