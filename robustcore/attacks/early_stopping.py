"""PGD for evaluation: it keeps each image's worst iterate, and stops attacking an image once its result is known."""

import torch
from torch import Tensor

from robustcore.attacks import pgd
from robustcore.attacks.norms import BALLS
from robustcore.attacks.objectives import Objective, compute_margin, encode_one_hot
from robustcore.config import Threat

_MAX_CYCLE_LENGTH = 12  # Longest cycle, in attack iterations, that early stopping detects.
_CYCLE_TOLERANCE = 1e-3  # As a fraction of the step size: a move and its reverse leave a rounding error.
# Iterations between two removals of finished images. Each removal waits for the device.
_REMOVAL_INTERVALS = {"cpu": 2, "cuda": 4}


class _WorstIterate:
    """For each image, the iterate with the largest margin so far. A NaN margin counts as the largest."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels
        self.margins = torch.full((len(images),), -torch.inf, device=images.device)

    def observe(self, images: Tensor, logits: Tensor) -> None:
        margins = compute_margin(logits, encode_one_hot(self.labels, logits.shape[1])).nan_to_num_(torch.inf)
        torch.where((margins > self.margins).view(-1, 1, 1, 1), images, self.images, out=self.images)
        self.margins = torch.maximum(margins, self.margins)

    def select_rows(self, indices: Tensor) -> None:
        self.images, self.labels, self.margins = self.images[indices], self.labels[indices], self.margins[indices]


def find_worst_iterates(
    model: pgd.Model,
    images: Tensor,
    labels: Tensor,
    offset: Tensor,
    objective: Objective,
    reference_labels: Tensor,
    threat: Threat,
    iteration_count: int,
) -> Tensor:
    """Run PGD from `images + offset`, and return for each image the iterate that is furthest from its label.

    An image leaves the batch once it is misclassified, or once its iterates repeat.
    """
    ball = BALLS[threat.norm].build(images, threat.eps)
    current, result = images + offset, torch.empty_like(images)
    worst, step_size = _WorstIterate(images.clone(), labels), images.new_full((), threat.step_size)
    active_rows, previous = torch.arange(len(images), device=images.device), None
    interval = _REMOVAL_INTERVALS[images.device.type]
    for first in range(0, iteration_count, interval):
        last = min(first + interval, iteration_count)
        output_gradient = pgd.bind_labels(objective, reference_labels[active_rows])
        pgd.run_pgd(model, current, ball, output_gradient, step_size, last - first, observe=worst.observe)
        active_mask = worst.margins <= 0
        if previous is not None:
            active_mask &= ball.compute_norm(current - previous).flatten() > _CYCLE_TOLERANCE * threat.step_size
        if last % _MAX_CYCLE_LENGTH == 0:
            previous = current.clone()
        if len(active_indices := active_mask.nonzero()[:, 0]) < len(active_rows):
            result[active_rows] = worst.images
            if not len(active_indices):
                return result
            worst.select_rows(active_indices)
            active_rows, current, ball = (
                active_rows[active_indices],
                current[active_indices],
                ball.select(active_indices),
            )
            previous = None if previous is None else previous[active_indices]
    with torch.no_grad():
        worst.observe(current, model(current))
    result[active_rows] = worst.images
    return result
