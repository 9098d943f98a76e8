"""95% confidence intervals for accuracies and their differences."""

import math
from collections import defaultdict
from statistics import NormalDist, fmean, stdev

Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)
_TOLERANCE = 1e-9  # Keeps 0 and 100 inside intervals whose bounds differ from them by a rounding error.


def compute_wilson_interval(percent: float, count: int) -> Interval:
    """Return the Wilson score interval, in percent, of an accuracy measured on `count` images."""
    proportion, correction = min(1, percent / 100), _Z**2 / count
    centre = (proportion + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    return max(0, 100 * (centre - half_width)), min(100, 100 * (centre + half_width))


def compute_average_interval(scores: list[tuple[str, float, Interval]]) -> Interval:
    """Return the interval of a mean of accuracies, each given as (test set, accuracy, interval).

    Errors on one test set are treated as fully correlated, and errors on different test sets as independent.
    """
    lower_margins: dict[str, float] = defaultdict(float)
    upper_margins: dict[str, float] = defaultdict(float)
    for test_set, accuracy, (low, high) in scores:
        lower_margins[test_set] += (accuracy - low) / len(scores)
        upper_margins[test_set] += (high - accuracy) / len(scores)
    mean = fmean(accuracy for _, accuracy, _ in scores)
    return mean - math.hypot(*lower_margins.values()), mean + math.hypot(*upper_margins.values())


def compare_with_reference(interval: Interval, reference: float) -> str:
    """Return whether the interval is `below`, `above` or `consistent` with the reference accuracy."""
    low, high = interval
    return "below" if high < reference - _TOLERANCE else "above" if low > reference + _TOLERANCE else "consistent"


def compute_paired_half_width(left: list[int], right: list[int], image_count: int) -> float:
    """Return the half-width, in points, of the test set's interval for a difference of two rows' accuracies.

    `left` and `right` hold one bit mask for each seed, whose bit i is set if image i is classified correctly.
    """
    bits = [[f"{mask:0{image_count}b}" for mask in masks] for masks in (left, right)]
    columns = zip(zip(*bits[0], strict=True), zip(*bits[1], strict=True), strict=True)
    differences = [(a.count("1") - b.count("1")) / len(left) for a, b in columns]
    # Agresti and Min's adjustment adds half an image to each outcome, so that no sample has an interval of width 0.
    count = image_count + 2
    variance = (math.fsum(value**2 for value in differences) + 1) / count - (math.fsum(differences) / count) ** 2
    return 100 * _Z * math.sqrt(variance / count)


def compute_seed_half_width(values: list[float]) -> float:
    """Return the half-width of Student's interval for the mean of `values`, or 0 for a single value."""
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
