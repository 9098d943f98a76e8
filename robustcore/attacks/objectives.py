"""What an attack maximises.

An objective is given by its gradient for the model's output. That takes 2 or 3 kernels in each attack iteration,
where differentiating its loss takes about 15.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Maps the model's [N, K] output and an [N, K] reference (one-hot labels, or probabilities) to an [N, K] gradient.
Objective = Callable[[Tensor, Tensor], Tensor]

_EXCLUDED_LOGIT = -1e30


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    return (labels[:, None] == torch.arange(class_count, device=labels.device)).float()


def compute_margin(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Return the [N] largest logits of the other classes minus those of the labels. Positive is misclassified."""
    return logits.add(one_hot, alpha=_EXCLUDED_LOGIT).amax(dim=1) - torch.linalg.vecdot(logits, one_hot)


def differentiate_log_odds(logits: Tensor, one_hot: Tensor) -> Tensor:
    """The log-odds against the label. Its gradient is the cross-entropy's, divided by 1 - p(label).

    That factor rounds to zero on a confident model, which the cross-entropy would then show as robust.
    """
    return logits.add(one_hot, alpha=_EXCLUDED_LOGIT).softmax(dim=1).sub_(one_hot)


def differentiate_margin(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Carlini and Wagner's loss, `compute_margin`."""
    runner_up = logits.add(one_hot, alpha=_EXCLUDED_LOGIT).argmax(dim=1)
    return encode_one_hot(runner_up, logits.shape[1]).sub_(one_hot)


def differentiate_divergence(logits: Tensor, clean_probabilities: Tensor) -> Tensor:
    """KL(clean, adversarial)."""
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        return torch.autograd.grad(leaf.log_softmax(dim=1), leaf, -clean_probabilities)[0]


def make_targeted(objective: Objective) -> Objective:
    """Return the objective whose reference is the class to reach."""
    return lambda logits, one_hot: objective(logits, one_hot).neg_()
