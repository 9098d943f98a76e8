"""Stores in format 1, which version 0.3.1 wrote."""

import json
import shutil

import pytest

from robustcore import load_model
from tests.reproduce.jobs.support import capture_plan
from tests.support import make_set_options, run_cli

DEMO_CELL = ["table", 1, "--profile", "demo", "--tasks", "Hand:Print", "--rows", "ucat-srdc", "--device", "cpu"]
DEMO_CELL += [*make_set_options("evaluation.audit_images=2"), "--json"]
UCAT_DEFAULTS_OF_THE_RELEASE = "ucat={pair_reduction: balanced, contrast_weight: 0.003, sal_weight: 0.02}"
FORMAT_2_FIELDS = ("stage", "method_code", "dependencies", "model", "parent_models", "execution")


@pytest.mark.parametrize(
    ("arguments", "identities"),
    [
        (
            [2, "--rows", "ucat-srdc", *make_set_options(UCAT_DEFAULTS_OF_THE_RELEASE)],
            {"cfebf9a03748eb76", "5eb95b154b5e64ee", "3073dab6ea3ca275"},
        ),
        ([5, "--paper", "sourcefree", "--rows", "both"], {"d10cd66a70466617", "7b9e7286a60877ca", "3bd78f8f402872ad"}),
    ],
)
def test_format_1_identities_match_those_of_the_release(tmp_path, monkeypatch, arguments, identities):
    plan = capture_plan(monkeypatch, "table", *arguments, "--profile", "quick", "--tasks", "A:W", "--workdir", tmp_path)
    assert identities <= {job.format_1_identity for job in plan.jobs.values()}


@pytest.mark.parametrize("location", ["store", "steps/pulled", "other/store"])
def test_format_1_jobs_are_outdated_reusable_and_prunable(demo, tmp_path, monkeypatch, location):
    plan = capture_plan(monkeypatch, *DEMO_CELL, "--workdir", demo[0])
    old_keys = {job.key: f"{job.format_1_identity}-00000000" for job in plan.jobs.values()}
    for key, old_key in old_keys.items():
        directory = shutil.copytree(plan.store.get_directory(key), tmp_path / location / old_key)
        record = {name: value for name, value in plan.store.read_record(key).items() if name not in FORMAT_2_FIELDS}
        record |= {"format_version": 1, "code": {"robustcore.hardware": "0"}}
        record["parents"] = {role: old_keys[parent] for role, parent in record["parents"].items()}
        (directory / "record.json").write_text(json.dumps(record))
    if location == "other/store":
        imported = run_cli("import", tmp_path / "other", "--workdir", tmp_path, "--json").json
        assert set(imported["imported"]) == set(imported["outdated"]) == set(old_keys.values())
    command = [*DEMO_CELL, "--workdir", tmp_path]

    jobs = run_cli(*command, "--dry-run").json["steps"]
    assert {(job["done"], job["outdated"]) for job in jobs} == {(False, "code changed in robustcore.hardware")}
    table = run_cli(*command, "--reuse-outdated").json
    assert table["trained"] == 0
    assert [cell["values"] for cell in table["cells"]] == [cell["values"] for cell in demo[1]["cells"]]
    load_model(model_path := table["cells"][0]["models"][0])
    with (tmp_path / model_path).open("r+b") as file:
        file.truncate(5000)
    assert sum(job["done"] for job in run_cli(*command, "--reuse-outdated", "--dry-run").json["steps"]) == 1
    assert set(run_cli("prune", "--yes", "--json", "--workdir", tmp_path).json["deleted"]) == set(old_keys.values())
