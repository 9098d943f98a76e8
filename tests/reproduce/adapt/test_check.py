"""The label-free check of `reproduce adapt`."""

from collections import Counter

import pytest
import torch

from reproduce.adapt import check, report
from robustcore.evaluation.diagnosis import describe_predictions
from tests.reproduce.adapt.support import run_adapt
from tests.support import make_random_dataset, make_set_options, save_images


def test_collapse_is_reported():
    even, collapsed = Counter(a=10, b=10, c=10), Counter(a=30)
    assert [check.check_collapse("student", counts).passed for counts in (even, collapsed)] == [True, False]
    assert report.count_effective_classes(even) == pytest.approx(3)
    assert report.list_warnings({"unadapted": even, "teacher": even, "student": even}) == []
    assert "collapse" in report.list_warnings({"unadapted": even, "teacher": even, "student": collapsed})[0]
    assert "Collapse" in check.summarize_criteria([check.check_collapse("student", collapsed)])["reasons"][0]


def test_an_unstable_student_and_agreement_by_chance_are_not_trusted():
    stability = check.make_score(9, 100) | {"attack": "apgd"}
    verdict = check.summarize_criteria(check.check_student(check.make_score(95, 100), stability))
    assert (verdict["trusted"], ["not robust" in reason for reason in verdict["reasons"]]) == (False, [True])
    skewed = [0] * 90 + [1] * 10
    unadapted = {"predictions": skewed, "margins": [5] * 100}
    assert check.check_target(unadapted, {"predictions": skewed})[0].passed
    assert not check.check_target(unadapted, {"predictions": skewed[::-1]})[0].passed  # 80% agreement.


def list_failed_criteria(features):
    """Check [N, 8] `features` against 3 classes. Each encoder has one feature for each class and one for none."""
    head = 30 * torch.eye(4)[:3].repeat(1, 2)
    unadapted = describe_predictions(features, features @ head.T, head, clip_dim=4)
    return [criterion.name for criterion in check.check_target(unadapted, {}) if not criterion.passed]


def test_a_true_target_passes_although_its_encoders_have_a_low_kappa():
    primary, clip = torch.eye(4)[[0] * 90 + [1] * 10], torch.eye(4)[[1] * 10 + [0] * 90]
    assert list_failed_criteria(torch.cat([primary, clip], dim=1)) == []


def test_a_target_fails_if_it_resembles_no_class_or_the_encoders_disagree():
    assert list_failed_criteria(torch.tensor([0.1, 0, 0, 1]).repeat(50, 2)) == ["class_similarity"]
    assert list_failed_criteria(torch.tensor([1, 0, 0, 0, 0, 0.5, 0, 0]).repeat(50, 1)) == ["encoder_agreement"]


def test_a_target_of_noise_is_not_trusted(baseline, tmp_path):
    root, _ = baseline
    noise = save_images(make_random_dataset(40), tmp_path / "noise")
    options = ["--source", root / "source", "--until", "teacher", *make_set_options("tuned.teacher.epochs=1")]
    result = run_adapt(root, tmp_path / "out", *options, "--json", target=noise)
    assert not result.json["check"]["trusted"]
    assert "Do not trust" in (tmp_path / "out/report.html").read_text()
