"""Agreement between two classifiers' labels for the same images. Imports no torch."""

import operator
from collections import Counter
from collections.abc import Sequence


def compute_agreement(left: Sequence[int], right: Sequence[int]) -> float:
    """Return the fraction of equal labels."""
    return sum(map(operator.eq, left, right)) / len(left)


def compute_chance_agreement(left: Sequence[int], right: Sequence[int]) -> float:
    """Return the expected agreement of independent classifiers with these class distributions."""
    left_counts = Counter(left)
    return sum(left_counts[label] for label in right) / len(left) ** 2


def compute_kappa(left: Sequence[int], right: Sequence[int]) -> float:
    """Return Cohen's kappa: 0 at chance and 1 at full agreement. It is 0 if both always give the same class."""
    chance = compute_chance_agreement(left, right)
    return (compute_agreement(left, right) - chance) / (1 - chance) if chance < 1 else 0
