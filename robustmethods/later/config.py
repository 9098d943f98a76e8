"""Settings that several later methods share, and the configs of their jobs. Imports no torch."""

from typing import Annotated, Any

from robustcore.config import (
    Attack,
    Augmentation,
    Config,
    Count,
    Head,
    Network,
    Number,
    Optimizer,
    Schedule,
    UnitInterval,
)
from robustmethods.spec import SearchRange

LossWeight = Annotated[Number, SearchRange(0.1, 10, log=True)]
AdamLearningRate = Annotated[Number, SearchRange(10**-4.5, 10**-2.5, log=True)]
SgdLearningRate = Annotated[Number, SearchRange(1e-3, 0.1, log=True)]


class LaterSettings(Config):
    """The base of each method's `Settings`. Unless a subclass builds another optimiser, it is SGD with momentum."""

    learning_rate: Number
    pretrained_scale: Number = 0.1  # Factor on the learning rate of a pretrained backbone.
    weight_decay: Number

    def build_optimizer(self) -> Optimizer:
        shared = {name: getattr(self, name) for name in LaterSettings.model_fields}
        return Optimizer(name="sgd", momentum=0.9, decay_power=0, **shared)

    def build_head(self) -> Head:
        """Return the head of the row's network. Not used by a row that starts from its teacher's weights."""
        return "linear"


class ReversalSettings(LaterSettings):
    """The schedules of the Transfer-Learning-Library, as functions of the fraction t of completed steps."""

    decay_rate: Number = 20.0  # The learning rate decays as (1 + decay_rate * t) ** -0.75.
    ramp_rate: Number = 10.0  # The gradient reversal's strength rises as tanh(ramp_rate * t).

    def build_optimizer(self) -> Optimizer:
        return super().build_optimizer().copy_with(nesterov=True, decay_power=0.75)


class AdamSettings(LaterSettings):
    """The optimiser of DART and its baselines: Adam with beta2 = 0.9, at a constant learning rate."""

    learning_rate: AdamLearningRate = 1e-3
    pretrained_scale: Number = 0.05
    weight_decay: Annotated[Number, SearchRange(1e-5, 1e-2, log=True)] = 1e-4
    beta1: Annotated[UnitInterval, SearchRange(0, 0.9)] = 0.9

    def build_optimizer(self) -> Optimizer:
        return super().build_optimizer().copy_with(name="adam", momentum=self.beta1, beta2=0.9)


class DiscriminatorSettings(AdamSettings):
    domain_weight: LossWeight = 1.0
    discriminator_steps: Annotated[Count, SearchRange(1, 7, log=True)] = 1  # For each step of the network.
    discriminator_learning_rate: AdamLearningRate = 1e-3
    discriminator_weight_decay: Annotated[Number, SearchRange(1e-6, 1e-2, log=True)] = 1e-4
    discriminator_dim: Count = 1024


class LaterConfig(Config):
    schedule: Schedule
    source_augmentation: Augmentation
    target_augmentation: Augmentation
    attack: Attack | None
    eps_warmup: UnitInterval
    settings: dict[str, Any]  # The values of the method's `Settings`, a class that worker processes cannot unpickle.


class NewStudentConfig(LaterConfig):
    """The config of a student that starts from `network.weights`."""

    network: Network
    head: Head
