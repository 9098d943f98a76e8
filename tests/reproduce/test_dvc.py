"""The real dvc.yaml under real DVC, in a copy of the project with two tiny tables."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from reproduce.tables.definitions import load_tables
from tests.support import ROOT, TINY

TASK_OPTIONS = "--device cpu --tasks Hand:Print"


def run_command(directory, *arguments):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    environment["DVC_SITE_CACHE_DIR"] = str(directory.parent / "site")
    done = subprocess.run(list(map(str, arguments)), cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def list_trained_jobs(project):
    records = [json.loads(path.read_text()) for path in project.glob("work/store/*/record.json")]
    return {(record["key"], record["finished"]): record["stage"] for record in records if record["kind"] != "evaluate"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dvc") / "project"
    for name in ("reproduce", "robustcore", "robustmethods", "ucat", "sourcefree"):
        shutil.copytree(ROOT / name, directory / name, symlinks=True)
    shutil.copytree(ROOT / ".dvc", directory / ".dvc", ignore=shutil.ignore_patterns("cache", "tmp", "config.local"))
    for name in ("dvc.yaml", ".dvcignore", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    params = yaml.safe_load((ROOT / "params.yaml").read_text())
    params["pipeline"]["tables"] = {name: params["pipeline"]["tables"][name] for name in ("ucat-6", "sourcefree-10")}
    params["pipeline"]["comparisons"] = {}
    params["pipeline"]["options"] = " ".join([TASK_OPTIONS, *(f"'{word}'" for word in TINY[4:])])
    (directory / "params.yaml").write_text(yaml.safe_dump(params))
    run_command(directory, "git", "init")
    run_command(directory, "dvc", "repro")
    run_command(directory, "git", "add", ".")
    run_command(directory, "git", "commit", "-m", "Baseline")
    return directory


def test_the_shipped_pipeline_and_the_documented_one_list_every_table():
    page = (ROOT / "docs/dvc.md").read_text().split("```yaml")[1].split("```")[0]
    for text, profile in (((ROOT / "params.yaml").read_text(), "demo"), (page, "paper")):
        pipeline = yaml.safe_load(text)["pipeline"]
        listed = {(entry["paper"], entry["table"], entry["profile"]) for entry in pipeline["tables"].values()}
        assert listed == {(paper, number, profile) for paper in load_tables() for number in load_tables()[paper]}
        assert {entry["data"] for entry in pipeline["tables"].values()} <= {".", *pipeline["data"]}


def test_pipeline_without_comparisons_loads_and_no_stage_consents_by_itself(tmp_path):
    page = (ROOT / "docs/dvc.md").read_text().split("```yaml")[1].split("```")[0]
    (tmp_path / "params.yaml").write_text(page.partition("  comparisons:")[0] + "profiles: {}\n")
    shutil.copy(ROOT / "dvc.yaml", tmp_path)
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text("[core]\nno_scm = true\ncheck_update = false\n")
    stages = run_command(tmp_path, "dvc", "stage", "list", "--name-only").split()
    assert ("table@ucat-2" in stages, any(stage.startswith("compare") for stage in stages)) == (True, False)
    assert "--yes" not in (ROOT / "dvc.yaml").read_text()


def test_a_second_repro_does_nothing_and_there_are_metrics_and_plots(project):
    assert "Running stage" not in run_command(project, "dvc", "repro")
    metrics = json.loads(run_command(project, "dvc", "metrics", "show", "--json"))[""]["data"]
    table = json.loads(next(project.glob("work/tables/demo/sourcefree-10-*.json")).read_text())
    own = next(cell["mean"] for cell in table["cells"] if cell["row"] == "both")
    assert metrics["metrics/sourcefree-10.json"]["data"]["method"] == {"clean": own}
    assert "accuracy-quapl" in run_command(project, "dvc", "plots", "show", "--json")


def test_pulled_jobs_are_not_trained_again(project):
    run_command(project, "dvc", "remote", "add", "--local", "--default", "directory", project.parent / "remote")
    run_command(project, "dvc", "push")
    run_command(project, "git", "clone", ".", clone := project.parent / "clone")
    shutil.copy(project / ".dvc/config.local", clone / ".dvc")
    run_command(clone, "dvc", "pull")
    arguments = ["python", "-m", "reproduce", "table", 6, *TASK_OPTIONS.split(), *TINY, "--json"]
    assert json.loads(run_command(clone, *arguments))["trained"] == 0
    with (clone / "robustcore/attacks/pgd.py").open("a") as source:
        source.write("# A comment reruns the stages.\n")
    assert run_command(clone, "dvc", "repro").count("Running stage") == 2
    assert list_trained_jobs(clone) == list_trained_jobs(project)


def test_an_experiment_on_a_source_free_setting_retrains_no_ucat_run(project):
    before = list_trained_jobs(project)
    run_command(project, "dvc", "exp", "run", "-S", "profiles.paper.all.sourcefree.pairs.weight=50")
    assert {stage for key, stage in list_trained_jobs(project).items() if key not in before} == {
        "sourcefree/adaptation"
    }
    assert "metrics/sourcefree-10.json" in json.loads(run_command(project, "dvc", "metrics", "diff", "--json"))


def test_dvc_sees_an_edited_method_file_and_a_changed_image_size(project):
    params = yaml.safe_load((project / "params.yaml").read_text())
    params["pipeline"]["tables"] = {}
    entry = {"benchmark": "embedded", "rows": "tuned", "profile": "demo", "data": "work/data/embedded"}
    params["pipeline"]["comparisons"] = {"small": entry}
    params["pipeline"]["options"] += " --method mine.py"
    params["profiles"]["demo"]["all"]["ucat"]["network"]["size"] = 24
    (project / "params.yaml").write_text(yaml.safe_dump(params))
    method_file = Path(shutil.copy(ROOT / "examples/mine.py", project))
    assert "Running stage 'data@embedded'" in run_command(project, "dvc", "repro")
    assert json.loads(run_command(project, "dvc", "status", "--json")) == {}
    assert set(json.loads((project / "metrics/small.json").read_text())) == {"tuned", "mine"}
    before = list_trained_jobs(project)
    method_file.write_text(method_file.read_text().replace("median", "mean"))
    run_command(project, "dvc", "repro")
    assert [stage for key, stage in list_trained_jobs(project).items() if key not in before] == [
        "custom:mine.py:ConfidentSelfTraining"
    ]
