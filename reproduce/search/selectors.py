"""The selectors of `--select`. Each maps the validation results of all candidates to their scores; higher is better."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

Results = list[dict[str, Any]]
ORACLE, DEFAULT_SELECTOR = "oracle", "robust-ensv"
MAX_CANDIDATE_COUNT = 1000


def score_ensemble_agreement(results: Results, under_attack: bool) -> list[float]:
    """Return each candidate's accuracy against the pseudo-labels of the candidates' mean probabilities."""
    images = zip(*(result["probabilities"] for result in results), strict=True)
    sums = ([sum(column) for column in zip(*rows, strict=True)] for rows in images)
    labels = [row.index(max(row)) for row in sums]
    return [
        fmean(
            prediction == label and (is_stable or not under_attack)
            for prediction, label, is_stable in zip(result["predictions"], labels, result["stable"], strict=True)
        )
        for result in results
    ]


def score_mixval(results: Results) -> list[float]:
    """Return the mean of each candidate's ranks, from 0, in MixVal's two fractions. Ties share their mean rank."""
    columns = zip(*(result["mixval"] for result in results), strict=True)
    ranks = [
        [sum(other < value for other in column) + (column.count(value) - 1) / 2 for value in column]
        for column in columns
    ]
    return list(map(fmean, zip(*ranks, strict=True)))


def score_oracle(results: Results) -> list[float]:
    """Return the accuracy on true labels, under the attack if the candidates were evaluated under one."""
    return [min(score["accuracy"] for score in result["scores"].values()) for result in results]


def _read_scores(name: str, results: Results) -> list[float]:
    return [result[name] for result in results]


SELECTORS: dict[str, Callable[[Results], list[float]]] = {
    "robust-ensv": partial(score_ensemble_agreement, under_attack=True),
    "ensv": partial(score_ensemble_agreement, under_attack=False),
    **{name: partial(_read_scores, name) for name in ("infomax", "bnm", "class-ami")},
    "mixval": score_mixval,
    ORACLE: score_oracle,
}
