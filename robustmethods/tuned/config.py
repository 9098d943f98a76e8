"""The tuned recipe's settings, and the config of each of its stages. Imports no torch."""

import operator
from typing import Annotated

from pydantic import Field

from robustcore.config import Attack, Augmentation, Budget, Config, Count, Network, Number, Schedule, UnitInterval

MAX_PROTOTYPE_IMAGES = 20_000  # Maximum number of target images from which a frozen teacher's head is computed.
PSEUDO_LABELLED_IMAGES_PER_EPOCH = 4_000  # The size of the subset that a trained teacher samples from in one epoch.


class StageSettings(Budget):
    learning_rate: Number  # Peak learning rate of AdamW.
    weight_decay: Number
    augmentation: Augmentation


class Search(Config):
    """The student's attack. Each batch is used `visits` times, and each attack resumes from the previous result."""

    eps_scale: Number  # Training epsilon, as a multiple of the evaluation epsilon.
    step_scale: Number  # Maximum step size, as a fraction of epsilon.
    step_spread: Annotated[Number, Field(ge=1)]  # Ratio of the maximum to the minimum step size.
    momentum: UnitInterval
    jitter: Number  # Radius of the noise added to the adversarial images, as a fraction of epsilon.
    first_steps: Count
    steps: Count
    visits: Count
    pool: Count  # Number of batches in rotation.
    warmup: UnitInterval


class Clip(Config):
    model: str  # An open_clip model name.
    weights: str  # An open_clip tag, or a path.


class TunedSettings(Config):
    """The `tuned` block of params.yaml."""

    network: Network  # The teacher's network.
    frozen: bool  # If True, the teacher classifies frozen features by prototype; the student is the protocol's network.
    clip: Clip | None = None  # A frozen teacher's second image encoder, whose text encoder reads the class names.
    input_size: Count | None = None  # A frozen teacher's student average-pools inputs of this size to its network's.
    fixed_prior: bool = False  # If True, a trained teacher keeps its first uneven estimate of the class distribution.
    pretrained_scale: Number
    source: StageSettings
    teacher: StageSettings
    student: StageSettings
    entropy_weight: Number
    neighbours: Count
    prior_images: Number
    label_smoothing: UnitInterval
    search: Search

    def describe_teacher(self) -> str:
        """Name the teacher's networks, for the notes of a table."""
        return self.network.backbone + (f" and CLIP {self.clip.model} ({self.clip.weights})" if self.clip else "")


class PrototypeConfig(Config):
    network: Network
    clip: Clip | None = Field(default=None, exclude_if=operator.not_)
    precision: str
    neighbours: Count
    prior_images: Number


class SelfTrainingConfig(Config):
    schedule: Schedule
    augmentation: Augmentation
    entropy_weight: Number
    fixed_prior: bool = Field(default=False, exclude_if=operator.not_)


class StudentConfig(Config):
    network: Network
    input_size: Count | None = Field(default=None, exclude_if=operator.not_)  # If set, it is above network.size.
    schedule: Schedule
    augmentation: Augmentation
    label_smoothing: UnitInterval
    attack: Attack  # Holds the evaluation epsilon.
    search: Search
