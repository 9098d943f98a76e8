import ast
import json
import shutil
import time

import numpy as np
import pytest

from robustcore.runtime import code_hash
from tests.support import ONE_CELL, ROOT, TINY, make_set_options, read_model_bytes, run_cli, start_cli, wait_for_json


def plan_keys(*arguments):
    return {step["key"] for step in run_cli(*arguments, "--dry-run", "--json").json["steps"]}


def hash_source(source):
    return code_hash.hash_syntax_tree(ast.parse(source))


def test_code_hash_ignores_comments_docstrings_and_layout():
    source = 'def f(x):\n    return f"{x:>{3}}" + str([0, None])\n'
    reformatted = '"""Doc."""\ndef f(x):  # why\n    """Doc."""\n    return (f\'{x:>{3}}\'\n + str([0, None,]))\n'
    assert hash_source(source) == hash_source(reformatted) == "2745031fc75baa27"  # on Python 3.11 and 3.12 alike
    for old, new in (("0,", "0.0,"), ("0,", "False,"), (", None", ""), ("+", "*")):
        assert hash_source(source.replace(old, new)) != hash_source(source)


def test_key_covers_only_the_inputs_of_its_job(tmp_path):
    arguments = ["table", 1, "--rows", "ucat-adda", "--tasks", "M:U", "--seeds", 0, "--workdir", tmp_path]
    default_keys = plan_keys(*arguments)
    assert plan_keys(*arguments, "--workdir", tmp_path / "elsewhere", "--device", "cuda") == default_keys
    assert (
        plan_keys(*arguments, *make_set_options("sourcefree.pairs.weight=3", "ucat.srdc.kmeans_rounds=2"))
        == default_keys
    )
    assert len(plan_keys(*arguments, *make_set_options("ucat.kl_weight=2")) & default_keys) == 1  # the source model
    assert len(plan_keys(*arguments, *make_set_options("evaluation.steps=7")) - default_keys) == 1
    assert not plan_keys(*arguments, "--seeds", 1) & default_keys
    assert default_keys < plan_keys("table", 5, *arguments[4:])


def test_a_users_weights_enter_the_key_by_content(tmp_path):
    def plan_with_weights(name, content):
        (tmp_path / name).write_text(content)
        return plan_keys(
            "table", 3, "--workdir", tmp_path, *make_set_options(f"ucat.network.weights={tmp_path / name}")
        )

    assert plan_with_weights("a", "same") == plan_with_weights("b", "same") != plan_with_weights("a", "other")


def test_weights_do_not_depend_on_target_labels_or_the_monitor(workdir, tmp_path):
    other = shutil.copytree(workdir, tmp_path / "other")
    with np.load(index := other / "data/embedded/print-20/index.npz") as stored:
        arrays = dict(stored)
    np.savez(index, labels=np.random.default_rng(0).permutation(arrays["labels"]), digests=arrays["digests"])
    for arguments, oracle in (
        (["table", 1, "--rows", "ucat-srdc,ucat-adda,lfat-srdc,satft-quapl-srdc,supervised"], "supervised"),
        (["table", 10, "--paper", "sourcefree"], None),
    ):
        arguments += ["--tasks", "Hand:Print", *TINY, "--json"]
        expected = read_model_bytes(run_cli(*arguments, "--workdir", workdir).json)
        shuffled = read_model_bytes(
            run_cli(*arguments, "--workdir", other, *make_set_options("evaluation.curve_images=9")).json
        )
        assert len(expected) == 5
        assert {row for row in expected if expected[row] != shuffled[row]} == {oracle} - {None}


def test_a_killed_run_resumes_to_the_same_weights_and_two_commands_train_once(workdir, tmp_path):
    arguments = [*ONE_CELL, *make_set_options("ucat.target.steps_per_epoch=40"), "--workdir"]
    shared = shutil.copytree(workdir, tmp_path / "shared")
    tables = [wait_for_json(process) for process in [start_cli(*arguments, shared) for _ in range(2)]]
    assert sum(table["trained"] for table in tables) == 2

    plan = run_cli(*arguments, workdir, "--dry-run").json["steps"]
    directory = workdir / "store" / next(step["key"] for step in plan if step["kind"] == "adapt")
    fast_clock = "import time; clock = time.monotonic; time.monotonic = lambda: 1e4 * clock()"  # Checkpoint at once.
    process = start_cli(*arguments, workdir, before=fast_clock)
    while not (directory / "checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert not (directory / "record.json").exists()

    assert read_model_bytes(wait_for_json(start_cli(*arguments, workdir))) == read_model_bytes(tables[0])
    assert {path.name for path in directory.iterdir()} == {
        "record.json",
        "history.json",
        "model.safetensors",
        "tensorboard",
    }


def test_edited_code_outdates_its_jobs_until_they_are_reused_or_pruned(workdir, tmp_path):
    assert run_cli(*ONE_CELL, "--workdir", workdir).json["trained"] == 2
    checkout = tmp_path / "checkout"
    for package in ("reproduce", "robustcore", "robustmethods", "ucat", "sourcefree"):
        shutil.copytree(ROOT / package, checkout / package)

    def append_and_run(file, addition, *arguments):
        with (checkout / file).open("a") as source:
            source.write(addition)
        return wait_for_json(start_cli(*(arguments or [*ONE_CELL, "--dry-run"]), "--workdir", workdir, cwd=checkout))

    for file, addition in (
        ("ucat/sal.py", "# words\n"),
        ("sourcefree/shot.py", "x = 1\n"),
        ("reproduce/cli/store.py", "x = 1\n"),
    ):
        assert all(step["done"] for step in append_and_run(file, addition)["steps"])
    steps = append_and_run("ucat/sal.py", "x = 1\n")["steps"]
    assert [step["outdated"] for step in steps] == [None] + ["code changed in ucat.sal"] * 3
    reused = append_and_run("ucat/sal.py", "", *ONE_CELL, "--reuse-outdated")
    assert reused["trained"] == 0
    assert all(cell["outdated"] for cell in reused["cells"])
    assert "*" in next(
        line
        for line in next(workdir.glob("tables/demo/ucat-1*.md")).read_text().splitlines()
        if line.startswith("| ucat-srdc")
    )
    assert len(append_and_run("ucat/sal.py", "", "prune", "--yes", "--json")["deleted"]) == 3
    assert len(list((workdir / "store").iterdir())) == 1


def test_prune_shows_and_asks_before_it_deletes(workdir, monkeypatch):
    monkeypatch.setattr("reproduce.commands.prune.plan_everything", lambda *arguments, **options: [])
    assert run_cli(*ONE_CELL, "--workdir", workdir).status == 0
    assert run_cli("prune", "--unused", "--workdir", workdir, "--json").json["steps"] == []
    shutil.rmtree(workdir / "tables")
    assert run_cli("prune", "--workdir", workdir, "--yes", "--json").json["steps"] == []
    result = run_cli("prune", "--unused", "--workdir", workdir)
    assert "--yes" in result.error_output
    assert "4 jobs to delete" in result.out
    assert len(list((workdir / "store").iterdir())) == 4


def test_record_describes_the_execution(model_path):
    record = json.loads(model_path.with_name("record.json").read_text())
    assert (record["format_version"], record["settings"]["schedule"]["compute"]["precision"]) == (2, "auto")
    assert (record["stage"], record["peak_device_memory_gb"]) == ("ucat/target", None)
    assert isinstance(record["execution"], dict)
    assert {"robustcore", "robustcore.data.digits", "robustcore.data.decoding"} <= set(record["code"])
    assert record["precision"] in ("bf16", "fp32")
    assert all(record[name] for name in ("commit", "hardware", "seconds", "versions"))
    assert not any(module.startswith(("reproduce", "sourcefree")) for module in record["code"])


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["list"],
        ["--version"],
        ["table", "II", "--rows", "ucat-srdc", "--dry-run"],
        [*ONE_CELL[:6], "--profile", "demo"],
    ],
)
def test_planning_a_repeated_dry_run_and_a_finished_table_import_no_torch(demo, arguments):
    options = [] if arguments[0].startswith("--") else ["--workdir", demo[0]]
    options += make_set_options("evaluation.audit_images=2") if "demo" in arguments else []
    if "--dry-run" in arguments:
        assert run_cli(*arguments, *options).status == 0
    process = start_cli(*arguments, *options, before="import sys; sys.modules['torch'] = None")
    err = process.communicate(timeout=120)[1]
    assert process.returncode == 0, err
