"""`compare --search`: the draws, the plan, the selectors, and what a selection may read."""

import csv
import json
import shutil
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from statistics import median

import numpy as np
import pytest
from scipy.stats import rankdata

from benchmarks import selection, subjects
from benchmarks.comparison import Options
from reproduce import api
from reproduce.search.candidates import Search, draw_value
from reproduce.search.selectors import DEFAULT_SELECTOR, ORACLE, SELECTORS
from reproduce.tables.fill import collect_lineage
from robustcore.data import splits
from robustmethods.registry import METHODS
from robustmethods.spec import SearchRange
from tests.support import TINY, run_cli

TASK = "embedded/Hand:Print"
ASSIGNMENTS = [value for value in TINY if "=" in value]
SEARCH = ["compare", "embedded", "--tasks", "Hand:Print", "--rows", "ucat-srdc", *TINY, "--search", 3, "--json"]
METHOD_SOURCE = """
from typing import Annotated

from robustcore.config import Config, Number
from robustcore.custom import CustomMethod
from robustmethods.spec import SearchRange


class Settings(Config):
    weight: Annotated[Number, SearchRange(2, 3)] = 1.0


class Diverging(CustomMethod):
    def forward(self, step):
        loss = self.embed(self.draw(self.target, step, "none")[1])[1].square().mean()
        return {"loss/square": loss * (1 if self.config.settings.weight > 1.5 else float("nan"))}
"""


def create_experiment(workdir, *assignments, profile="demo"):
    experiment = subjects.create_experiment("ucat", profile, list(assignments), Options("cpu", 1, workdir))
    experiment.is_strict = True
    return experiment


def plan_draws(workdir, row, count, seed=0, assignments=()):
    return Search(count, ORACLE).add_model(create_experiment(workdir, *assignments), TASK, row, seed).selection.draws


@pytest.fixture(scope="module")
def searched(demo, tmp_path_factory):
    """The work directory and the table of one search with the default selector."""
    workdir = tmp_path_factory.mktemp("search")
    shutil.copytree(demo[0] / "data", workdir / "data")
    return workdir, run_cli(*SEARCH, "--workdir", workdir).json


def test_the_ensemble_selectors_score_against_the_mean_probabilities():
    # The sums are [1.4, 1.6], [2.1, 0.9] and [0.9, 2.1], so the labels are 1, 0, 1. A majority vote would give 0, 0, 1.
    results = [
        {"probabilities": [[0.6, 0.4], [0.9, 0.1], [0.2, 0.8]], "predictions": [0, 0, 1], "stable": [1, 1, 1]},
        {"probabilities": [[0.7, 0.3], [0.4, 0.6], [0.6, 0.4]], "predictions": [0, 1, 0], "stable": [1, 1, 1]},
        {"probabilities": [[0.1, 0.9], [0.8, 0.2], [0.1, 0.9]], "predictions": [1, 0, 1], "stable": [0, 1, 0]},
    ]
    assert SELECTORS["ensv"](results) == pytest.approx([2 / 3, 0, 1])
    assert SELECTORS["robust-ensv"](results) == pytest.approx([2 / 3, 0, 1 / 3])


def test_mixval_averages_ranks_and_the_oracle_reads_the_robust_accuracy():
    fractions = [[1.0, 0.0], [0.9, 0.6], [0.9, 0.5], [0.2, 0.7]]
    expected = rankdata(fractions, axis=0).mean(axis=1) - 1
    assert SELECTORS["mixval"]([{"mixval": pair} for pair in fractions]) == pytest.approx(expected)
    assert SELECTORS[ORACLE]([{"scores": {"clean": {"accuracy": 90}, "pgd-20": {"accuracy": 40}}}]) == [40]


def test_draws_cover_their_range_uniformly_or_log_uniformly():
    for interval, expected_median in ((SearchRange(1, 100), 50.5), (SearchRange(1, 100, log=True), 10)):
        values = [draw_value(interval, False, str(seed)) for seed in range(2000)]
        assert 1 <= min(values) < 1.5 < 95 < max(values) <= 100
        assert median(values) == pytest.approx(expected_median, rel=0.15)
    assert {draw_value(SearchRange(1, 4), True, str(seed)) for seed in range(99)} == {1, 2, 3, 4}


def test_a_larger_search_extends_a_smaller_one_and_omits_the_keys_of_set(tmp_path):
    draws = plan_draws(tmp_path, "dart", 4)
    assert draws[0]["dart.learning_rate"] == 1e-3
    assert len({draw["dart.learning_rate"] for draw in draws}) == 4
    assert plan_draws(tmp_path, "dart", 2) == draws[:2] != plan_draws(tmp_path, "dart", 2, seed=1)
    assert set(draws[1]) - set(plan_draws(tmp_path, "dart", 2, 0, ["dart.beta1=0.5"])[1]) == {"dart.beta1"}
    assert plan_draws(tmp_path, "supervised", 4, 0, ["ucat.supervised_learning_rate=0.1"]) == [{}]


def test_every_row_has_ranges_that_hold_its_defaults_and_change_its_jobs(tmp_path):
    experiment = create_experiment(tmp_path)
    for row, spec in METHODS.items():
        default = experiment.add_model(TASK, row, 0)
        assert spec.search_ranges, row
        for key, interval in spec.search_ranges.items():
            value = attrgetter(key)(default.settings)
            assert interval.low <= value <= interval.high, (row, key)
            changed = {key: interval.low if value != interval.low else interval.high}
            assert experiment.add_model(TASK, row, 0, fixed=changed).job is not default.job, (row, key)


@pytest.mark.parametrize("selector", [DEFAULT_SELECTOR, ORACLE])
def test_no_job_of_a_search_receives_a_test_split_and_only_the_oracles_target_labels(tmp_path, selector):
    experiment = create_experiment(tmp_path)
    for row in (row for row, spec in METHODS.items() if not spec.is_oracle):
        Search(2, selector).add_model(experiment, TASK, row, 0)
    specs = [job.spec for job in experiment.plan.jobs.values()]
    assert {spec.monitor.data.part for spec in specs if spec.monitor} == {"validation"}
    assert {split.part for spec in specs for split in spec.data.values()} == {"fit", "validation"}
    target_reads = {
        (spec.trains, split.part, split.labelled)
        for spec in specs
        for split in spec.data.values()
        if split.domain.name == "print"
    }
    assert target_reads == {(True, "fit", False), (False, "validation", selector == ORACLE)}


@pytest.mark.parametrize("row", ["ucat-srdc", "dart", "tarot", "rat", "tuned"])
def test_the_candidates_share_their_teachers(tmp_path, row):
    jobs = Search(3, DEFAULT_SELECTOR).add_model(create_experiment(tmp_path), TASK, row, 0).selection.jobs
    models = {job.parents["model"] for job in jobs}
    assert len(models) == 3
    assert len({frozenset(collect_lineage(model) - {model}) for model in models}) == 1


def test_only_the_selected_candidate_is_tested_and_a_second_call_runs_nothing(searched):
    workdir, table = searched
    (result,), keys = table["cells"][1]["selections"], table["provenance"]["keys"]
    scores = [candidate["score"] for candidate in result["candidates"]]
    assert (table["finished"], table["trained"], table["cells"][1]["n"]) == (True, 4, 400)
    assert (result["selected"], table["cells"][1]["oracle"]) == (scores.index(max(scores)), False)
    assert f"--search 3 --select {DEFAULT_SELECTOR}" in table["command"]
    records = [json.loads((workdir / "store" / key / "record.json").read_text()) for key in keys]
    tested = {each["parents"]["model"] for each in records if each["data"].get("data", {}).get("part") == "test"}
    assert tested == {Path(table["cells"][1]["models"][0]).parent.name}
    parameters = records[keys.index(tested.pop())]["parameters"]
    assert result["candidates"][result["selected"]]["settings"].items() <= parameters.items()
    repeated = run_cli(*SEARCH, "--workdir", workdir)
    assert (repeated.json["cells"], repeated.json["trained"]) == (table["cells"], 0)
    assert "0 to train, 0 to evaluate" in repeated.err


def test_shuffled_target_labels_and_other_test_images_do_not_change_the_default_selection(
    searched, workdir, monkeypatch
):
    def select_changed_split(prepared, split, device):
        if split.domain.name == "print":
            prepared = replace(prepared, labels=np.random.default_rng(0).permutation(prepared.labels))
        return select_split(prepared, replace(split, part="validation") if split.part == "test" else split, device)

    select_split, expected = splits.select_split, searched[1]["cells"][0]
    monkeypatch.setattr(splits, "select_split", select_changed_split)
    cell = run_cli(*SEARCH, "--workdir", workdir).json["cells"][0]
    assert cell["n"] != expected["n"]
    assert cell["selections"] == expected["selections"]
    assert Path(cell["models"][0]).read_bytes() == Path(expected["models"][0]).read_bytes()


def test_an_undecided_search_shows_no_value(searched):
    assert run_cli(*SEARCH, "--search", 1, "--workdir", searched[0]).json["finished"]  # This tests the first candidate.
    table = run_cli(*SEARCH, "--search", 4, "--stored", "--workdir", searched[0]).json
    cell = table["cells"][1]
    assert (table["finished"], cell["mean"], cell["audit"]["mean"], cell["models"]) == (False, None, None, [])


def test_the_oracle_trains_nothing_more_and_is_marked_in_every_output(searched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--select", ORACLE, "--workdir", searched[0], "--out", tmp_path, "--track", "search"]
    for style, name in (("full", "ucat-srdc (oracle)"), ("compact", "UCAT (SRDC) (oracle)")):
        table = run_cli(*SEARCH, *options, "--style", style).json
        files = {Path(file).suffix: Path(file).read_text() for file in table["files"]}
        assert name in files[".tex"]
    assert (table["trained"], {cell["oracle"] for cell in table["cells"]}) == (0, {True})
    assert {(line["oracle"], line["selector"]) for line in csv.DictReader(files[".csv"].splitlines())} == {
        ("True", ORACLE)
    }
    report = Path(api.report(source=tmp_path, workdir=tmp_path)["path"]).read_text()
    assert "1. UCAT (SRDC) (oracle)" in report
    for text in (files[".md"], report, run_cli(*SEARCH[:-1], *options).out, Path("metrics/search.json").read_text()):
        assert "ucat-srdc (oracle)" in text


def test_the_benchmark_measures_each_selector_on_the_same_candidates(searched):
    oracle = run_cli(*SEARCH, "--select", ORACLE, "--workdir", searched[0]).json["cells"][0]["selections"][0]
    accuracies = [candidate["score"] for candidate in oracle["candidates"]]
    losses = selection.measure_losses(create_experiment(searched[0], *ASSIGNMENTS), 3, TASK, "ucat-srdc", 0)
    assert set(losses) == {*SELECTORS, "no search", "random"} - {ORACLE}
    assert (
        losses[DEFAULT_SELECTOR] == max(accuracies) - accuracies[searched[1]["cells"][0]["selections"][0]["selected"]]
    )
    assert losses["random"] == pytest.approx(max(accuracies) - sum(accuracies) / 3)


def test_a_search_of_a_method_file_omits_a_diverged_candidate_and_does_not_retry_it(searched, tmp_path):
    (tmp_path / "diverging.py").write_text(METHOD_SOURCE)
    arguments = [*SEARCH, "--search", 2, "--rows", "diverging", "--method", tmp_path / "diverging.py"]
    table = run_cli(*arguments, "--workdir", searched[0]).json
    (result,) = table["cells"][0]["selections"]
    assert (table["finished"], result["selected"]) == (True, 1)
    assert [candidate["failed"] for candidate in result["candidates"]] == [True, False]
    assert "1 candidate failed to train" in Path(table["files"][0]).read_text()
    assert "0 to train" in run_cli(*arguments, "--workdir", searched[0]).err
    all_failed = run_cli(*arguments, "--search", 1, "--workdir", searched[0])
    assert (all_failed.status, "NaN" in all_failed.err) == (1, True)


def test_the_api_plans_every_row_with_the_same_number_of_candidates(tmp_path):
    options = {"profile": "demo", "tasks": ["Hand:Print"], "stored": True, "workdir": tmp_path}
    table = api.compare("embedded", rows=["all"], search=2, select="bnm", **options)
    assert (set(table["rows"]), table["search"]) == (set(METHODS), {"count": 2, "selector": "bnm"})
    assert {len(cell["selections"][0]["candidates"]) for cell in table["cells"]} == {2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "bnm"}, "Add --search"),
        ({"search": 2, "select": "orcale"}, "Did you mean 'oracle'"),
        ({"search": 0}, "search=0"),
        ({"search": 2, "settings": {"evaluate_on": "all"}}, "evaluate_on=all"),
    ],
)
def test_an_invalid_search_is_refused(tmp_path, options, message):
    with pytest.raises(api.UserError, match=message):
        api.compare("embedded", profile="demo", workdir=tmp_path, **options)


@pytest.mark.parametrize("arguments", ["3, 2", "0, 1, log=True"])
def test_an_invalid_range_in_a_method_file_is_refused(tmp_path, arguments):
    (tmp_path / "invalid.py").write_text(METHOD_SOURCE.replace("2, 3", arguments))
    assert (
        "needs low < high" in run_cli(*SEARCH, "--method", tmp_path / "invalid.py", "--workdir", tmp_path).error_output
    )
