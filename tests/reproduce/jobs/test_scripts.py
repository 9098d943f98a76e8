"""A user's files: imports, snapshots, and the dependencies of their jobs."""

import ast
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
from huggingface_hub import constants

from reproduce.jobs import dependencies, launch
from reproduce.jobs.scripts import Script
from robustcore import load_model
from robustcore.config import Network
from robustcore.runtime import code_hash, sources
from tests.reproduce.jobs.support import capture_plan, store_stub_result
from tests.support import ONE_CELL, TINY, run_cli

METHOD = """
from pathlib import Path
from robustcore.custom import CustomMethod
import parts

print("a message")

class Mine(CustomMethod):
    def forward(self, step):
        self.model.head.bias.data[0] = parts.VALUE + int(Path(__file__).with_name("offset.txt").read_text())
        return {"loss/zero": 0 * self.embed(self.draw(self.target, step, "none")[1])[1].sum()}
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("source", "module", "file", "expected"),
    [
        ("from .b import c", "a", "__init__.py", {"a", "a.b", "a.b.c"}),
        ("from .. import c", "a.b.m", "m.py", {"a", "a.c"}),
        ("def f():\n import x.y", "a", "a.py", {"x", "x.y"}),
    ],
)
def test_imports_include_packages_and_relative_modules(source, module, file, expected):
    assert set(code_hash.list_imports(ast.parse(source), module, Path(file))) == expected


@pytest.mark.parametrize("module", ["network", "models.network"])
def test_each_file_imports_its_own_neighbours(tmp_path, monkeypatch, capsys, module):
    monkeypatch.setitem(sys.modules, "network", callers_module := ModuleType("network"))
    original_path = list(sys.path)
    for value in (1, 2):
        entry = f"def build():\n from {module} import VALUE\n print('text')\n return VALUE"
        write_files(tmp_path / str(value), {"entry.py": entry, f"{module.replace('.', '/')}.py": f"VALUE = {value}"})
        with Script.read(tmp_path / str(value) / "entry.py").import_definition("build") as build:
            assert build() == value
    assert (sys.modules["network"], sys.path, capsys.readouterr().out) == (callers_module, original_path, "")


def test_project_module_edited_before_its_import_runs_as_hashed(tmp_path, monkeypatch):
    write_files(tmp_path, {"edited.py": "VALUE = 2"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sources.PROJECT_SOURCES, tmp_path.resolve() / "edited.py", b"VALUE = 1")
    with sources.import_from_snapshot(["edited"]):
        __import__("edited")
    assert sys.modules.pop("edited").VALUE == 1


def test_method_result_follows_the_files_that_it_imports_and_opens(workdir, tmp_path, monkeypatch):
    directory = tmp_path / "own"
    files = {"parts/__init__.py": "from .values import VALUE", "parts/values.py": "VALUE = 1", "offset.txt": "10"}
    write_files(directory, files | {"mine.py": METHOD})
    command = ["table", 1, "--tasks", "Hand:Print", "--rows", "lfat-srdc", "--method", directory / "mine.py", *TINY]
    command += ["--workdir", workdir, "--json"]

    def run_method():
        table = run_cli(*command).json
        model = load_model(next(cell["models"][0] for cell in table["cells"] if cell["row"] == "mine"))
        return round(model.head.bias[0].item()), table["trained"]

    def list_outdated_reasons():
        return [job["outdated"] for job in run_cli(*command, "--dry-run").json["steps"] if job["outdated"]]

    with monkeypatch.context() as patch:  # The edit comes between planning and training.
        patch.setattr(launch, "show_plan", lambda plan: write_files(directory, {"parts/values.py": "VALUE = 2"}))
        assert run_method()[0] == 11
    assert "code changed in parts.values" in list_outdated_reasons()
    write_files(directory, files | {"offset.txt": "20"})
    assert "code changed in method:offset.txt" in list_outdated_reasons()
    assert run_method() == (21, 1)
    write_files(directory, files)
    assert run_method() == (11, 0)


def test_new_hub_revision_outdates_the_jobs_that_loaded_the_old_one(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, network = tmp_path / "hub/models--a--b", Network(backbone="lenet", weights="hf:a/b/w.pt", size=20)
    write_files(repository, {"refs/main": "old", "snapshots/old/w.pt": "1", "snapshots/new/w.pt": "2"})
    plan = capture_plan(monkeypatch, *ONE_CELL, "--workdir", tmp_path)
    store_stub_result(plan, plan.list_pending_jobs()[0], dependencies=dependencies.hash_hub_weights(network))

    def plan_first_job():
        return json.loads(run_cli(*ONE_CELL, "--workdir", tmp_path, "--dry-run").out)["steps"][0]

    assert plan_first_job()["done"]
    write_files(repository, {"refs/main": "new"})
    assert plan_first_job()["outdated"] == "code changed in hf:a/b/w.pt"
    write_files(repository, {"refs/main": "absent"})
    assert plan_first_job()["done"]
