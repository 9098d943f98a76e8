"""Assign labels that are balanced between the classes only as far as the target appears to be balanced."""

import torch
from torch import Tensor

# The effective number of predicted classes, as a fraction of all classes, at which evenness is 0 and 1.
_UNEVEN_CLASS_FRACTION, _EVEN_CLASS_FRACTION = 0.7, 0.85
_SINKHORN_ITERATIONS = 10
_OFFSET_DECAY = 0.9  # Relaxes the constraint on the class sizes, as in unbalanced optimal transport.
_MAX_OFFSET = 4  # In logits. It bounds the number of images that an absent class can take.


def estimate_evenness(logits: Tensor) -> float:
    """Return 1 if the predictions of [N, K] `logits` are close to uniform, falling to 0 if they are far from it."""
    fractions = torch.bincount(logits.argmax(dim=1)) / len(logits)
    class_fraction = float(torch.special.entr(fractions).sum().exp()) / logits.shape[1]
    return min(1, max(0, (class_fraction - _UNEVEN_CLASS_FRACTION) / (_EVEN_CLASS_FRACTION - _UNEVEN_CLASS_FRACTION)))


def assign_labels(logits: Tensor, evenness: float) -> Tensor:
    """Return the [N] argmax of `logits` plus class offsets that even out the class sizes. They are 0 at evenness=0."""
    offsets = logits.new_zeros(logits.shape[1])
    for _ in range(_SINKHORN_ITERATIONS):
        relative_sizes = (logits + offsets).softmax(dim=1).mean(dim=0) * len(offsets)
        offsets = (_OFFSET_DECAY * offsets - evenness * (relative_sizes + 1e-6).log()).clamp(-_MAX_OFFSET, _MAX_OFFSET)
    return (logits + offsets).argmax(dim=1)
