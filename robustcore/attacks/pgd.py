"""The gradient attack loop. PGD, BIM, CW and the KL attack differ only in their objective and their start."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustcore.attacks import objectives
from robustcore.attacks.norms import BALLS, Ball
from robustcore.attacks.objectives import Objective
from robustcore.config import Attack, Norm
from robustcore.errors import UserError
from robustcore.runtime import distributed

Model = Callable[[Tensor], Tensor]

_PIXEL_TOLERANCE = 1e-5
_KL_START_STD = 0.001  # The gradient of the KL divergence is zero at the clean image.

# Each attack's objective, and the radius of its random start as a fraction of epsilon.
GRADIENT_ATTACKS: dict[str, tuple[Objective, float]] = {
    "pgd": (objectives.differentiate_log_odds, 1.0),
    "bim": (objectives.differentiate_log_odds, 0.0),
    "cw": (objectives.differentiate_margin, 1.0),
}


def compute_input_gradient(
    model: Model, images: Tensor, compute_output_gradient: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the model's output, and the objective's gradient for `images`."""
    with torch.enable_grad():
        leaf = images.detach().requires_grad_()
        output = model(leaf)
    return output.detach(), torch.autograd.grad(output, leaf, compute_output_gradient(output.detach()))[0]


def run_pgd(
    model: Model,
    images: Tensor,
    ball: Ball,
    compute_output_gradient: Callable[[Tensor], Tensor],
    step_size: Tensor,
    iteration_count: int,
    compute_direction: Callable[[Tensor], Tensor] | None = None,
    observe: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Run projected gradient ascent on `images`, in place and without waiting for the device.

    `compute_direction` replaces the ball's mapping from a gradient to a move, in units of the 0-dim `step_size`.
    `observe` receives each iterate with its output, before the move.
    """
    ball.project(images)
    for _ in range(iteration_count):
        output, gradient = compute_input_gradient(model, images, compute_output_gradient)
        if observe:
            observe(images, output)
        ball.project(images.addcmul_((compute_direction or ball.compute_direction)(gradient), step_size))
    return images


def bind_labels(objective: Objective, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the objective as a function of the logits. The labels are encoded once, at the first call."""
    one_hot: Tensor | None = None

    def compute_output_gradient(logits: Tensor) -> Tensor:
        nonlocal one_hot
        one_hot = objectives.encode_one_hot(labels, logits.shape[1]) if one_hot is None else one_hot
        return objective(logits, one_hot)

    return compute_output_gradient


def run_training_attack(
    model: Model, images: Tensor, labels: Tensor | None, attack: Attack, offset: Tensor, eps: Tensor, step_size: Tensor
) -> Tensor:
    """Run `attack` from `images + offset`, sharded over the ranks. Without labels, run the KL attack of TRADES."""

    def attack_shard(images: Tensor, offset: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            with torch.no_grad():
                probabilities = model(images).softmax(dim=1)
            objective = lambda logits: objectives.differentiate_divergence(logits, probabilities)  # noqa: E731
        else:
            objective = bind_labels(GRADIENT_ATTACKS[attack.name][0], labels)
        ball = BALLS[attack.norm].build(images, eps)
        return run_pgd(model, images + offset, ball, objective, step_size, attack.steps)

    return distributed.map_sharded(attack_shard, images.detach().float(), offset, *([] if labels is None else [labels]))


def run_labelled_attack(model: Model, images: Tensor, labels: Tensor, attack: Attack) -> Tensor:
    """Run PGD, BIM or CW for all its iterations, from a start drawn from the global random stream."""
    check_pixel_range(images)
    offset = sample_start_offset(images, attack, label_free=False)
    return run_training_attack(
        model, images, labels, attack, offset, *images.new_tensor([attack.eps, attack.step_size])
    )


def sample_start_offset(images: Tensor, attack: Attack, label_free: bool) -> Tensor:
    if label_free:
        return _sample_like(images, torch.randn).mul_(_KL_START_STD)
    return sample_uniform_offset(images, GRADIENT_ATTACKS[attack.name][1] * attack.eps, attack.norm)


def sample_uniform_offset(images: Tensor, radius: Tensor | float, norm: Norm = "linf") -> Tensor:
    return BALLS[norm].sample_offset(_sample_like(images, torch.rand), radius)


def _sample_like(images: Tensor, sample: Callable[..., Tensor]) -> Tensor:
    """Return noise with the strides of `images`. Sampling directly into a channels-last tensor is not vectorised."""
    return sample(images.numel(), device=images.device).as_strided(images.shape, torch.empty_like(images).stride())


def check_pixel_range(images: Tensor) -> None:
    """Raise a UserError unless `images` are in [0, 1], the scale of epsilon."""
    minimum, maximum = float(images.min()), float(images.max())
    if not (minimum >= -_PIXEL_TOLERANCE and maximum <= 1 + _PIXEL_TOLERANCE):
        raise UserError(
            f"The images range from {minimum:.3g} to {maximum:.3g}, so they appear to be normalised. "
            "Pass pixels in [0, 1], and normalise inside the model."
        )
