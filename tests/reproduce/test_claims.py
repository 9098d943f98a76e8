"""The verdicts on the papers' claims, from hand-made tables."""

import json
import math

import numpy as np
import pytest

from reproduce.tables import claims
from reproduce.tables.definitions import load_tables
from robustcore.evaluation import intervals
from tests.support import run_cli

IMAGE_COUNT = 1000


def make_cell(row, *correct_counts):
    """Return a cell in which each seed classifies the first of `IMAGE_COUNT` images correctly."""
    values = [100 * count / IMAGE_COUNT for count in correct_counts]
    return {
        **{"row": row, "column": "M:U", "metric": "robust", "published": 86.9, "models": [row], "n": IMAGE_COUNT},
        "values": values,
        "correct": [f"{2**count - 1:x}" for count in correct_counts],
        "interval": intervals.compute_wilson_interval(float(np.mean(values)), IMAGE_COUNT),
    }


def evaluate_claim(claim_id, *cells):
    document = {"paper": "ucat", "table": 1, "tasks": ["digits/M:U"], "cells": cells}
    (claim,) = (claim for claim in claims.evaluate_claims({"quick/ucat-1": document}) if claim["id"] == claim_id)
    return claim["results"][0]


def test_every_claim_names_rows_of_its_tables():
    for claim in claims.load_claims():
        for number in claim.tables:
            rows = {*load_tables()[claim.paper][number].rows, claims.PUBLISHED}
            assert {row for pair in claim.pairs for row in pair} <= rows, claim.id


@pytest.mark.parametrize(
    ("ucat", "lfat", "expected"),
    [
        ((820, 821, 819), (800, 800, 800), "confirmed"),
        ((800, 800, 800), (820, 821, 819), "contradicted"),
        ((900, 700, 860), (800, 800, 800), "undecided"),  # The seeds disagree.
        ((801, 801, 801), (800, 800, 800), "undecided"),  # One image.
        ((900,), (500,), "undecided"),  # One seed.
    ],
)
def test_the_verdict_covers_seeds_and_test_images(ucat, lfat, expected):
    result = evaluate_claim("ucat-beats-lfat", make_cell("ucat-srdc", *ucat), make_cell("lfat-srdc", *lfat))
    assert result["verdict"] == expected
    assert result["comparisons"][0]["difference"] == pytest.approx((np.mean(ucat) - np.mean(lfat)) / 10, abs=1e-3)


def test_a_table_without_per_image_results_gets_the_wider_unpaired_interval():
    cells = [make_cell("ucat-srdc", 820, 821, 819) | {"correct": None}, make_cell("lfat-srdc", 800, 800, 800)]
    (comparison,) = evaluate_claim("ucat-beats-lfat", *cells)["comparisons"]
    assert (comparison["paired"], comparison["verdict"]) == (False, "undecided")


@pytest.mark.parametrize(("count", "expected"), [(769, "contradicted"), (850, "undecided"), (880, "confirmed")])
def test_a_published_value_is_compared_within_the_margin(count, expected):
    assert evaluate_claim("ucat-accuracy", make_cell("ucat-srdc", count))["verdict"] == expected


def test_the_half_widths_match_their_formulas():
    # 30 images that only the left row classifies correctly, and 10 that only the right row does.
    plus, minus, count = 30.5, 10.5, 102
    expected = 195.996 * math.sqrt(plus + minus - (plus - minus) ** 2 / count) / count
    assert intervals.compute_paired_half_width([2**30 - 1], [2**40 - 2**30], 100) == pytest.approx(expected, rel=1e-4)
    assert intervals.compute_seed_half_width([1, 2, 3]) == pytest.approx(4.3027 / math.sqrt(3), rel=1e-4)


def test_the_report_computes_verdicts_from_a_tables_json_without_the_store(demo, tmp_path):
    clean, robust = demo[1]["cells"]
    assert 100 * int(robust["correct"][0], 16).bit_count() / robust["n"] == pytest.approx(robust["mean"], abs=1e-3)
    cells = [clean, robust, robust | {"row": "lfat-srdc", "models": []}]
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo" / "ucat-1.json").write_text(json.dumps(demo[1] | {"cells": cells}))
    result = run_cli("report", "--from", tmp_path, "--workdir", tmp_path / "empty", "--markdown")
    assert "| UCAT is more robust than LFAT | demo/ucat-1 | undecided | 1 undecided |" in result.out
    assert "| ucat-srdc minus lfat-srdc | 1 | +0.0 [" in result.out
    assert "ucat-srdc minus lfat-srdc" in (tmp_path / "empty" / "report.html").read_text()
