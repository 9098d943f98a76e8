"""Settings that every method shares. Imports no torch, because planning reads them."""

import math
import operator
import re
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from robustcore.errors import make_unknown_name_error


def _parse_number(value: object) -> object:
    """Parse `8/255` and `1e-3`, which YAML reads as strings."""
    if isinstance(value, bool):
        raise ValueError("expected a number, not a boolean")
    if not isinstance(value, str):
        return value
    try:
        return float(Fraction(value.replace(" ", "")))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError(f"'{value}' is not a number such as 0.031, 1e-3 or 8/255") from None


def _check_pixel_distance(value: float, info: ValidationInfo) -> float:
    """Refuse an L-inf distance of 1 or more. The norm is a preceding field, or else in the validation context."""
    if value >= 1 and (info.data or info.context or {}).get("norm", "linf") == "linf":
        raise ValueError(f"pixels range from 0 to 1, so {value:g} allows any image; did you mean {value:g}/255?")
    return value


Number = Annotated[float, BeforeValidator(_parse_number), Field(ge=0)]
UnitInterval = Annotated[Number, Field(le=1)]
PixelDistance = Annotated[Number, AfterValidator(_check_pixel_distance)]
Count = Annotated[int, Field(ge=1, strict=True)]
Augmentation = Literal[
    "none",
    "crop",
    "crop-affine",
    "crop-flip",
    "crop-flip-affine",
    "affine",
    "affine-colour",
    "affine-colour-invert",
    "affine-restyle",
    "elastic",
]
Norm = Literal["linf", "l2"]
NORM_NAMES: dict[Norm, str] = {"linf": "Linf", "l2": "L2"}  # As in model files, ONNX metadata and AutoAttack.


class Config(BaseModel):
    """Base of all settings: typed, immutable, and closed to unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def copy_with(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class HeadShape(Config):
    """A bottleneck (linear layer and BatchNorm), followed by a classifier without weight normalisation."""

    bottleneck_dim: Count
    relu: bool = True  # Whether a ReLU follows the bottleneck.
    hidden_dim: Count | None = None  # The width of the classifier's hidden layer. None makes it linear.
    dropout: UnitInterval = 0.0  # After the bottleneck and after the hidden layer.


Head = Literal["linear", "bottleneck", "hidden"] | HeadShape


class Threat(Config):
    """A ball of radius `eps` in `norm`. Each attack iteration moves by `step_size` in that norm."""

    # The default is not serialised, so the identities of L-inf jobs do not depend on this field.
    norm: Norm = Field(default="linf", exclude_if=lambda norm: norm == "linf")
    eps: PixelDistance
    step_size: PixelDistance


class Attack(Threat):
    """The attack used in training. `steps` is its number of iterations."""

    steps: Count
    name: Literal["pgd", "bim", "cw"] = "pgd"

    def apply_warmup(self, step: int, warmup_steps: float) -> Self:
        """Return the attack for `step`, with epsilon and step size rising linearly over `warmup_steps`."""
        if step + 1 >= warmup_steps:
            return self
        fraction = (step + 1) / warmup_steps
        return self.copy_with(eps=self.eps * fraction, step_size=self.step_size * fraction)


class Network(Config):
    backbone: str  # `lenet`, `convnet`, any timm name, or `torchvision/NAME`
    weights: str  # `none`, `imagenet` (timm's for that name), `hf:OWNER/REPO/FILE`, or a path
    size: Annotated[int, Field(ge=16, le=1024)]


class Optimizer(Config):
    name: Literal["sgd", "adam", "adamw"]
    learning_rate: Number
    pretrained_scale: Number  # Factor on the learning rate of a pretrained backbone.
    decay_power: Number  # The learning rate decays as (1 + 10 t) ** -decay_power.
    momentum: UnitInterval
    weight_decay: Number
    nesterov: bool = Field(default=False, exclude_if=operator.not_)
    beta2: UnitInterval = Field(default=0.999, exclude_if=lambda beta2: beta2 == 0.999)  # Adam's; beta1 is `momentum`.


class Compute(Config):
    precision: Literal["auto", "bf16", "fp32"]
    checkpoint_activations: bool
    # False lets a GPU use autotuned and nondeterministic kernels, so a resumed run is no longer bit-exact.
    deterministic: bool = Field(default=True, exclude_if=operator.truth)


class Budget(Config):
    epochs: Count
    steps_per_epoch: Count | None  # None is one pass over the larger training set.
    batch_size: Annotated[int, Field(ge=2, strict=True)]


class Schedule(Config):
    """The settings that the training loop reads."""

    epochs: Count
    steps_per_epoch: Count
    batch_size: Count
    optimizer: Optimizer
    compute: Compute

    @classmethod
    def from_budget(cls, image_count: int, budget: Budget, optimizer: Optimizer, compute: Compute) -> Self:
        """Return the schedule of `budget` for a training set of `image_count` images."""
        return cls(
            epochs=budget.epochs,
            steps_per_epoch=budget.steps_per_epoch or math.ceil(image_count / budget.batch_size),
            batch_size=budget.batch_size,
            optimizer=optimizer,
            compute=compute,
        )

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


class PairLoss(Config):
    weight: Number
    margin: Number
    reduction: Literal["balanced", "mean"]


class Adda(Config):
    weight: Number  # The weight of the encoder's loss.
    hidden: Count  # The width of the discriminator's hidden layers.


class SupervisedConfig(Config):
    """Training on labels: standard without an attack, adversarial with one."""

    network: Network
    head: Head
    schedule: Schedule
    augmentation: Augmentation
    attack: Attack | None
    eps_warmup: UnitInterval  # Epsilon rises from 0 over this fraction of the steps.
    label_smoothing: UnitInterval = 0.0


class CustomConfig(Config):
    schedule: Schedule
    augmentation: Augmentation
    attack: Attack


class ImportedModelConfig(Config):
    """A user's model that replaces source training. `network.weights` is its file."""

    network: Network


def parse_attack(name: str) -> tuple[str, int]:
    """Return an evaluation attack's family and iteration count: `pgd-20` gives ("pgd", 20)."""
    fixed_iterations = {"apgd": 100, "square": 5000, "autoattack": 100}
    if name in fixed_iterations:
        return name, fixed_iterations[name]
    if match := re.fullmatch(r"(pgd|bim|cw|fab)-([1-9][0-9]{0,4})", name):
        return match[1], int(match[2])
    raise make_unknown_name_error("attack", name, ["pgd-20", "bim-40", "cw-100", "fab-100", *fixed_iterations])


class EvaluationConfig(Config):
    threat: Threat | None  # None evaluates clean accuracy only.
    attacks: tuple[str, ...] = ()
    limit: Count | None = None  # Size of the fixed sample to evaluate. None evaluates all images.
    target_draws: int = 0  # If positive, attacks are targeted and averaged over this many draws of target classes.
