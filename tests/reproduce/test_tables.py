import copy
import csv
import io
import shlex
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from scipy.stats import binomtest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from reproduce.jobs import runner
from reproduce.tables import fill, render
from reproduce.tables.definitions import load_tables
from robustcore.evaluation import intervals
from tests.support import ROOT, TINY, make_set_options, run_cli

# The cell count of each table, and the number of published values that the paper's text lacks.
CELL_COUNTS = {("ucat", n): size for n, size in enumerate([54, 132, 18, 216, 120, 76, 25, 25, 10], start=1)}
CELL_COUNTS |= {
    ("sourcefree", n): size for n, size in enumerate([21, 39, 21, 65, 35, 65, 65, 65, 65, 35, 65, 65], start=1)
}
MISSING_VALUE_COUNTS = {("ucat", 4): 36}


def read_table_file(workdir, suffix):
    (path,) = workdir.glob(f"tables/demo/*.{suffix}")
    return path.read_text()


def make_clean_score(recalls):
    mean = fmean(recalls)
    return {"accuracy": mean, "class_mean": mean, "by_class": recalls, "class_sizes": [40] * len(recalls)}


@pytest.mark.parametrize(("paper", "number"), CELL_COUNTS)
def test_a_dry_run_lists_the_papers_grid_without_data(tmp_path, paper, number):
    table = run_cli("table", number, "--paper", paper, "--dry-run", "--json", "--workdir", tmp_path).json
    assert len(table["cells"]) == CELL_COUNTS[paper, number]
    assert sum(cell["published"] is None for cell in table["cells"]) == MISSING_VALUE_COUNTS.get((paper, number), 0)
    assert table["steps"]
    assert not any(step["done"] for step in table["steps"])
    assert not list(tmp_path.iterdir())


def test_published_rows_average_to_their_published_averages():
    checked = 0
    for table in load_tables()["sourcefree"].values():
        cells = run_cli("table", table.number, "--paper", "sourcefree", "--dry-run", "--json").json["cells"]
        for row in {cell["row"] for cell in cells}:
            *values, average = [cell["published"] for cell in cells if cell["row"] == row]
            checked += fmean(values) == pytest.approx(average, abs=0.1)
    assert checked == 54


def test_tables_that_share_runs_have_the_same_keys():
    def list_training_keys(number, *arguments):
        steps = run_cli("table", number, "--paper", "sourcefree", "--dry-run", "--json", *arguments).json["steps"]
        return {step["key"] for step in steps if step["kind"] != "evaluate"}

    assert list_training_keys(5) == list_training_keys(10)
    assert list_training_keys(1, "--rows", "gamma-0.2") == list_training_keys(5, "--rows", "both")


@pytest.mark.parametrize(("correct", "count"), [(0, 10), (81, 100), (1900, 2007), (7, 7)])
def test_the_interval_is_wilsons(correct, count):
    expected = binomtest(correct, count).proportion_ci(method="wilson")
    assert intervals.compute_wilson_interval(100 * correct / count, count) == pytest.approx(
        (100 * expected.low, 100 * expected.high)
    )


def test_verdicts_and_the_interval_of_an_average():
    assert [intervals.compare_with_reference((80, 90), paper) for paper in (79, 80, 90, 91)] == [
        "above",
        "consistent",
        "consistent",
        "below",
    ]
    assert intervals.compute_average_interval([("a", 50, (44, 56)), ("b", 70, (62, 78))]) == pytest.approx((55, 65))
    assert intervals.compute_average_interval([("a", 50, (44, 56)), ("a", 70, (62, 78))]) == pytest.approx((53, 67))


def test_seeds_give_a_mean_and_a_spread_and_a_second_call_trains_nothing(workdir):
    arguments = [
        "table",
        5,
        "--paper",
        "sourcefree",
        "--rows",
        "robust-source",
        "--seeds",
        "0,1",
        *TINY,
        "--workdir",
        workdir,
    ]
    first, second = (run_cli(*arguments, "--json").json for _ in range(2))
    assert (first["trained"], second["trained"], first["cells"]) == (12, 0, second["cells"])
    *cells, average = first["cells"]
    assert average["values"] == pytest.approx(
        [fmean(cell["values"][seed] for cell in cells) for seed in (0, 1)], abs=1e-3
    )
    for cell in first["cells"]:
        assert (cell["mean"], cell["std"]) == pytest.approx((fmean(cell["values"]), stdev(cell["values"])), abs=1e-3)
        assert cell["published"] is None
    assert {path.suffix for path in (workdir / "tables" / "demo").iterdir()} == {".md", ".csv", ".tex", ".json"}


def test_the_audit_marks_a_gap_that_sampling_does_not_explain(workdir, monkeypatch):
    arguments = ["table", 1, "--rows", "supervised", "--tasks", "Hand:Print", *TINY, "--workdir", workdir, "--json"]
    assert run_cli(*arguments).status == 0
    for apgd, gap in ((62.0, True), (91.0, False)):
        scores = {"clean": make_clean_score([99.0] * 10), "pgd-2": {"accuracy": 93.0}, "apgd": {"accuracy": apgd}}
        monkeypatch.setattr(
            "reproduce.jobs.plan.Plan.get_result", lambda plan, job, scores=scores: {"n": 200, "scores": scores}
        )
        assert run_cli(*arguments).json["cells"][1]["audit"]["gap"] is gap
        assert ("] !" in run_cli(*arguments[:-1]).out) is gap


def test_an_audit_by_autoattack_is_named_so_in_every_form(workdir):
    arguments = ["table", 1, "--rows", "supervised", "--tasks", "Hand:Print", *TINY, "--workdir", workdir]
    assert "AutoAttack" in run_cli(*arguments, *make_set_options("evaluation.audit_attack=autoattack")).out
    for suffix in ("md", "csv", "tex"):
        text = read_table_file(workdir, suffix).lower()
        assert ("autoattack" in text, "apgd" in text) == (True, False)


def test_an_interrupted_table_prints_the_papers_own_method(workdir, monkeypatch):
    execute = runner._execute

    def interrupt_at_first_baseline(job, *arguments):
        if "standard" in job.name:
            raise KeyboardInterrupt
        execute(job, *arguments)

    monkeypatch.setattr(runner, "_execute", interrupt_at_first_baseline)
    result = run_cli("table", 1, "--tasks", "Hand:Print", *TINY, "--workdir", workdir)
    assert (result.status, "Unfinished" in result.out) == (130, True)
    lines = csv.DictReader(io.StringIO(read_table_file(workdir, "csv")))
    assert {line["row"] for line in lines if line["mean"]} == {"ucat-srdc"}


def test_a_diverging_job_stores_no_result_and_stops_only_its_own_row(workdir):
    arguments = ["--tasks", "Hand:Print", "--rows", "ucat-srdc,supervised", *make_set_options("ucat.sal_weight=1e38")]
    result = run_cli("table", 1, *arguments, *TINY, "--workdir", workdir)
    assert (result.status, "ucat-srdc/seed0 failed: The loss" in result.err) == (1, True)
    assert len(list(workdir.rglob("model.safetensors"))) == 2


def test_a_long_plan_requires_confirmation(workdir):
    message = run_cli(
        "table", 1, *TINY, *make_set_options("ucat.target.epochs=1000000"), "--workdir", workdir
    ).error_output
    assert all(part in message for part in ("Estimate: about", "--yes", "--profile quick"))
    assert not (workdir / "store").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["table", 10], "Choose from 1, 2"),
        (["table", 1, "--rows", "ucat_srdc"], "Did you mean 'ucat-srdc'"),
        (["table", 1, "--tasks", "m:u"], "Did you mean 'M:U'"),
        (["table", 1, "--profile", "fast"], "paper, quick, demo"),
        (["table", 1, "--seeds", "one"], "seeds"),
        (["table", 1, "--device", "gpu"], "Unknown device"),
        (["figure", 2], "no figure '2'"),
        (["data", "office-31"], "Did you mean 'office31'"),
        (["data", "usps"], "reproduce data usps --from PATH"),
        (["report"], "No finished table"),
    ],
)
def test_invalid_arguments_exit_with_status_2(tmp_path, arguments, message):
    assert message in run_cli(*arguments, "--workdir", tmp_path).error_output


def test_names_are_escaped_in_every_format(demo, capsys):
    document = copy.deepcopy(demo[1])
    document["cells"] = [document["cells"][0] | {"column": name} for name in ("=SUM(A1)", "<b>", "[red]", "a_b&c|d")]
    render.show(document)
    assert "[red]" in capsys.readouterr().out
    assert [line[1] for line in csv.reader(io.StringIO(render.render_csv(document)))][1:3] == ["'=SUM(A1)", "<b>"]
    assert r"\textless{}b\textgreater{} & {[}red{]} & a\_b\&c\textbar{}d" in render.render_latex(document)
    assert r"| \<b\> | [red] | a_b\&c\|d |" in render.render_markdown(document)


def test_tensorboard_gets_losses_accuracies_hyperparameters_and_images(demo):
    events = EventMultiplexer().AddRunsFromDirectory(
        str(next(demo[0].glob("tensorboard/demo/ucat-1/embedded/Hand-to-Print/ucat-srdc/seed0")))
    )
    (training,) = events.Reload().Runs().values()
    expected = {"loss/sal", "loss/kl", "loss/target_centres", "pseudo_labels/ratio", "accuracy/source", "target/robust"}
    assert expected <= set(training["scalars"])
    events = EventMultiplexer().AddRunsFromDirectory(
        str(next(demo[0].glob("tensorboard/demo/ucat-1/embedded/Hand-to-Print/ucat-srdc/seed0-pgd-20")))
    )
    assert events.Reload().Runs()["."]["images"] == ["clean above adversarial"]
    assert events.Scalars(".", "final/pgd-20")[0].value == pytest.approx(demo[1]["cells"][1]["mean"])
    assert events.PluginRunToTagToContent("hparams")["."]


ONE_ROW = ["table", 1, "--rows", "supervised", "--tasks", "Hand:Print", *TINY]


@pytest.mark.parametrize(
    ("recalls", "expected"),
    [
        ([100] + [0] * 9, True),
        ([11] * 10, True),
        ([90] * 3 + [0] * 7, True),
        ([30] * 9 + [0], False),
        ([70, 60], False),
    ],
)
def test_collapse_is_chance_accuracy_or_the_loss_of_most_classes(recalls, expected):
    assert fill.is_collapsed(make_clean_score(recalls)) is expected


def test_every_format_states_the_protocol_and_marks_a_collapsed_run(workdir):
    untrained = make_set_options("ucat.supervised_learning_rate=0")
    table = run_cli(*ONE_ROW, *untrained, "--workdir", workdir, "--json").json
    assert [cell["collapsed"] for cell in table["cells"]] == [[0], [0]]
    for suffix in ("md", "tex", "csv", "json"):
        assert all(term in read_table_file(workdir, suffix) for term in ("linf", "0.1", "pgd-2", "lenet", "collapsed"))
    assert {line["collapsed"] for line in csv.DictReader(io.StringIO(read_table_file(workdir, "csv")))} == {"True"}


def test_a_table_names_mixed_precisions(demo):
    first, second = demo[1]["cells"]
    assert "mixes" not in render.render_markdown(demo[1])
    cells = [first | {"precisions": ["fp32"]}, second | {"row": "both", "precisions": ["bf16"]}]
    assert "precisions: fp32 in ucat-srdc; bf16 in both" in render.render_markdown(demo[1] | {"cells": cells})


def test_the_untargeted_audit_is_not_compared_with_a_targeted_attack(workdir, monkeypatch):
    scores = {"clean": make_clean_score([99.0] * 10), "pgd-40": {"accuracy": 93.0}, "apgd": {"accuracy": 62.0}}
    monkeypatch.setattr("reproduce.jobs.plan.Plan.get_result", lambda plan, job: {"n": 200, "scores": scores})
    for number, expected in ((7, True), (8, False)):
        arguments = ["--rows", "pgd-40", "--tasks", "Hand:Print", *TINY, "--workdir", workdir, "--json"]
        assert run_cli("table", number, *arguments).json["cells"][0]["audit"]["gap"] is expected


def test_variants_keep_their_files_and_the_recorded_command_reproduces_them(workdir, monkeypatch):
    monkeypatch.chdir(workdir.parent)
    Path("own").mkdir()
    shutil.copy(ROOT / "examples/mine.py", "own")
    Path("mine.yaml").write_text("profiles: {demo: {all: {ucat: {attack: {eps: 0.05}}}}}")
    first = run_cli(*ONE_ROW, "--json").json
    contents = [Path(file).read_bytes() for file in first["files"]]
    second = run_cli(*ONE_ROW, "--method", "own/mine.py", "--params", "mine.yaml", "--json").json
    assert [Path(file).read_bytes() for file in first["files"]] == contents
    rerun = run_cli(*shlex.split(second["command"])[1:], "--json").json
    assert (rerun["trained"], rerun["cells"], rerun["files"]) == (0, second["cells"], second["files"])
    assert len(set(run_cli("report", "--json").json["sections"])) == 2


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["table", 1], "paper/ucat-1.tex"),
        (["table", 1], "paper/ucat-1.json"),
        (["figure", 3], "paper/ucat-figure-3.png"),
        (["compare", "pacs"], "paper/compare-pacs.csv"),
    ],
)
def test_out_does_not_replace_an_unrelated_file(tmp_path, arguments, name):
    (tmp_path / "paper").mkdir()
    (tmp_path / name).write_text("{}")
    assert name in run_cli(*arguments, "--out", tmp_path, "--workdir", tmp_path / "work").error_output
    assert name in run_cli("report", "--out", tmp_path / name, "--workdir", tmp_path / "work").error_output
    assert (tmp_path / name).read_text() == "{}"
