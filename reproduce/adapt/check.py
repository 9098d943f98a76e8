"""The label-free check: criteria on the models' predictions that say whether to trust a result of `adapt`.

docs/own-images.md describes each criterion, and `python -m benchmarks.teacher_check` measures the error rates.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from robustcore.evaluation.agreement import compute_agreement, compute_chance_agreement
from robustcore.evaluation.intervals import compute_wilson_interval

Score = dict[str, Any]  # `percent`, `n` and `interval`

_MIN_SIMILAR_PERCENT, _MIN_SIMILARITY = 50, 0.14
_MIN_ENCODER_AGREEMENT_PERCENT = 40
_MIN_KAPPA = 0.5
_MIN_DECISIVE_PERCENT, _DECISIVE_MARGIN = 50, 1.0  # The margin is between the two largest logits.
_MIN_OTHER_CLASSES_PERCENT = 5
_MIN_STUDENT_AGREEMENT_PERCENT = 60
_MIN_STABILITY_PERCENT = 40
_OTHER_CLASSES_ADVICE = "The target may show other classes, or differ too much from the source. Measure it with --test."
_STUDENT_ADVICE = "Try a smaller --eps, or train longer."


@dataclass(frozen=True)
class Criterion:
    name: str
    description: str
    score: Score
    limit: float  # The criterion passes if the score is above this percentage.
    advice: str

    @property
    def passed(self) -> bool:
        return bool(self.score["percent"] > self.limit)


def make_score(percent: float, image_count: int) -> Score:
    return {"percent": percent, "n": image_count, "interval": list(compute_wilson_interval(percent, image_count))}


def format_score(score: Score) -> str:
    return "{percent:.1f}% [{interval[0]:.1f}, {interval[1]:.1f}] of {n}".format(**score)


def score_agreement(left: Sequence[int], right: Sequence[int]) -> Score:
    return make_score(100 * compute_agreement(left, right), len(left))


def check_target(unadapted: dict[str, Any], adapted: dict[str, Any]) -> list[Criterion]:
    """Test whether the target shows the source's classes. The arguments are results of `compute_predictions`."""
    is_decisive = [margin >= _DECISIVE_MARGIN for margin in unadapted["margins"]]
    if "similarities" not in unadapted:
        return [
            _check_source_agreement(unadapted["predictions"], adapted["predictions"]),
            _check_fraction("decisiveness", "The unadapted model is decisive on", is_decisive, _MIN_DECISIVE_PERCENT),
        ]
    # Both criteria are means over single images with fixed limits, so an uneven class distribution is not penalised.
    is_similar = [similarity >= _MIN_SIMILARITY for similarity in unadapted["similarities"]]
    columns = zip(*unadapted["encoder_predictions"], is_decisive, strict=True)
    is_agreed = [left == right and decisive for left, right, decisive in columns]
    description = "The two pretrained encoders agree decisively on"
    return [
        _check_fraction("class_similarity", "A source class is similar to", is_similar, _MIN_SIMILAR_PERCENT),
        _check_fraction("encoder_agreement", description, is_agreed, _MIN_ENCODER_AGREEMENT_PERCENT),
    ]


def check_collapse(role: str, counts: Counter[str]) -> Criterion:
    ((name, largest_count),) = counts.most_common(1)
    return Criterion(
        f"{role}_diversity",
        f"The {role} predicts another class than '{name}' for",
        make_score(100 * (counts.total() - largest_count) / counts.total(), counts.total()),
        _MIN_OTHER_CLASSES_PERCENT,
        "Collapse: unless the target is that class, the model is unusable. Try a smaller --eps or learning rate.",
    )


def check_student(agreement: Score, stability: Score) -> list[Criterion]:
    return [
        Criterion(
            "student_agreement",
            "The student agrees with its teacher on",
            agreement,
            _MIN_STUDENT_AGREEMENT_PERCENT,
            _STUDENT_ADVICE,
        ),
        Criterion(
            "stability",
            f"The student keeps its prediction under {stability['attack']} on",
            stability,
            _MIN_STABILITY_PERCENT,
            f"The student is not robust. {_STUDENT_ADVICE}",
        ),
    ]


def summarize_criteria(criteria: list[Criterion]) -> dict[str, Any]:
    """Return the report's `check`."""
    reasons = [
        f"{each.description} {format_score(each.score)} images, and more than {each.limit:.0f}% is required. "
        + each.advice
        for each in criteria
        if not each.passed
    ]
    details = [
        {"name": each.name, "description": each.description, "passed": each.passed, "limit": each.limit, **each.score}
        for each in criteria
    ]
    return {"trusted": not reasons, "reasons": reasons, "criteria": details}


def _check_fraction(name: str, description: str, mask: list[bool], limit: float) -> Criterion:
    score = make_score(100 * sum(mask) / len(mask), len(mask))
    return Criterion(name, description, score, limit, _OTHER_CLASSES_ADVICE)


def _check_source_agreement(unadapted: list[int], adapted: list[int]) -> Criterion:
    """The limit allows for chance, since two classifiers with one favourite class often agree on any images."""
    chance = compute_chance_agreement(unadapted, adapted)
    limit, description = 100 * (chance + _MIN_KAPPA * (1 - chance)), "The adapted and the unadapted model agree on"
    return Criterion("source_agreement", description, score_agreement(unadapted, adapted), limit, _OTHER_CLASSES_ADVICE)
