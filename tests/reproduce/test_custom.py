"""A researcher's own method as a row, and the tuned row."""

import shutil

import pytest

from reproduce import api
from reproduce.tables.definitions import load_tables
from tests.support import ROOT, TINY, run_cli

EXAMPLE = ROOT / "examples" / "mine.py"


def test_the_example_is_the_one_in_the_docs():
    assert EXAMPLE.read_text() in (ROOT / "docs" / "extending.md").read_text()


def test_the_example_learns_and_stands_beside_the_papers_rows(demo, tmp_path):
    workdir = shutil.copytree(demo[0], tmp_path / "work", symlinks=True)
    selection = {"tasks": ["Hand:Print"], "rows": ["ucat-srdc"], "settings": {"evaluation.audit_images": 2}}
    table = api.table(2, profile="demo", methods=[EXAMPLE], workdir=workdir, device="cpu", **selection)
    robust = {cell["row"]: cell for cell in table["cells"] if cell["metric"] == "robust"}
    assert table["trained"] == 1
    assert [(row, cell["extra"]) for row, cell in robust.items()] == [("ucat-srdc", False), ("mine", True)]
    assert robust["mine"]["mean"] > 30


def test_the_file_enters_the_key_by_its_code(tmp_path):
    def plan_keys(directory, text):
        (file := tmp_path / directory / "mine.py").parent.mkdir()
        file.write_text(text)
        arguments = ["--rows", "both", "--method", file, "--dry-run", "--workdir", tmp_path, "--json"]
        return [step["key"] for step in run_cli("table", 5, "--paper", "sourcefree", *TINY, *arguments).json["steps"]]

    original_keys = plan_keys("a", EXAMPLE.read_text())
    assert plan_keys("b", EXAMPLE.read_text() + "# a comment\n") == original_keys
    assert plan_keys("c", EXAMPLE.read_text().replace("median", "mean")) != original_keys


@pytest.mark.parametrize(("text", "message"), [("class A:\n", "not valid Python"), ("x = 1\n", "one subclass")])
def test_a_file_without_a_method_is_refused(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    assert message in run_cli("table", 2, *TINY, "--method", tmp_path / "mine.py", "--workdir", tmp_path).error_output


def test_tuned_is_an_extra_row_that_runs_only_when_asked_for(workdir):
    offered = {
        (paper, n) for paper in load_tables() for n, table in load_tables()[paper].items() if "tuned" in table.rows
    }
    assert offered == {("ucat", n) for n in (1, 2, 3, 4)} | {("sourcefree", n) for n in range(4, 13)}
    arguments = ["table", 1, "--profile", "demo", "--tasks", "Hand:Print", "--workdir", workdir]
    assert "tuned" not in run_cli(*arguments, "--dry-run").out
    result = run_cli(*arguments, "--rows", "tuned", "--set", "evaluation.audit_images=2", "--json")
    clean, robust = result.json["cells"]
    assert (clean["extra"], clean["published"]) == (True, None)
    assert robust["mean"] > 60
    assert "tuned (not in the paper)" in next(workdir.glob("tables/demo/ucat-1*.md")).read_text()
