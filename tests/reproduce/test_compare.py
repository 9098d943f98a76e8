"""Any registered row under any protocol: in the papers' tables, in `compare` and in `adapt`."""

import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import subjects
from benchmarks.comparison import Options
from reproduce import api
from reproduce.adapt.directory_benchmark import read_directory_benchmark
from reproduce.settings.params import Params
from robustcore.data import catalog, splits
from robustmethods import method_file, registry
from robustmethods.spec import SearchRange
from tests.support import ROOT, TINY, make_random_dataset, make_set_options, read_model_bytes, run_cli, save_images

DOMAINS = ("line art", "night v1.2", "real world")
METHOD_SOURCE = """
from typing import Annotated

from robustcore.config import Config, Number
from robustcore.custom import CustomMethod
from robustmethods.spec import SearchRange


class Settings(Config):
    weight: Annotated[Number, SearchRange(0.1, 10, log=True)] = 1.0


class Constant(CustomMethod):
    def forward(self, step):
        _, images = self.draw(self.target, step, self.config.augmentation)
        return {"loss/constant": self.config.settings.weight + 0 * self.embed(images)[1].sum()}
"""


@pytest.fixture
def images(tmp_path):
    for seed, name in enumerate(DOMAINS):
        save_images(make_random_dataset(30, classes=3, seed=seed), tmp_path / "my images" / name)
    return tmp_path / "my images"


@pytest.fixture
def method_path(tmp_path):
    (tmp_path / "constant.py").write_text(METHOD_SOURCE)
    return tmp_path / "constant.py"


def plan_table(workdir, *arguments):
    return run_cli(*arguments, "--dry-run", "--json", "--workdir", workdir).json


@pytest.mark.parametrize("protocol_name", registry.PROTOCOLS)
@pytest.mark.parametrize("task", ["office31/A:W", "embedded/Hand:Print"])
def test_every_row_takes_the_protocols_task_threat_and_network(tmp_path, protocol_name, task):
    experiment = subjects.create_experiment(protocol_name, "quick", [], Options("cpu", 1, tmp_path))
    experiment.is_strict = True
    for row, spec in registry.METHODS.items():
        model = experiment.add_model(task, row, seed=0)
        job, protocol = model.job.spec, model.protocol
        assert (job.network.backbone, job.network.size) == (protocol.network.backbone, protocol.network.size), row
        if spec.is_robust_adaptation:
            assert job.config.attack.eps == protocol.attack.eps, row
            assert job.config.schedule.steps == protocol.student_schedule.steps, row


@pytest.mark.parametrize(
    "command", [["table", 1], ["compare", "digits", "--rows", "supervised,satft-0.8-adda,both,tuned"]]
)
def test_all_rows_take_the_same_number_of_target_steps(tmp_path, command):
    table = plan_table(tmp_path, *command, "--seeds", 0)
    assert [protocol["steps"] for protocol in table["protocols"].values()] == [37_520] * 3
    assert table["departures"] == {}


def test_a_row_of_the_other_paper_is_set_apart_and_lists_its_departures(tmp_path):
    table = plan_table(tmp_path, "table", 5, "--paper", "sourcefree", "--rows", "ucat-srdc,both", "--tasks", "A:W")
    rows = [(cell["row"], cell["extra"], cell["published"]) for cell in table["cells"]]
    assert rows == [("both", False, 88.7), ("ucat-srdc", True, None)]
    assert table["departures"] == {"ucat-srdc": {"A:W": ["reads source images"]}}
    table = plan_table(tmp_path, "table", 1, "--rows", "both,tuned,oracle-90", "--tasks", "M:U")
    assert {cell["eps"] for cell in table["cells"]} == {0.3}
    assert {cell["row"] for cell in table["cells"] if cell["oracle"]} == {"oracle-90"}
    assert table["departures"] == {
        "tuned": {"M:U": ["backbone convnet at 28 pixels", "target steps 16,000, batch size 128"]}
    }


def test_compare_applies_eps_and_backbone_to_all_rows(tmp_path):
    table = plan_table(tmp_path, "compare", "digits", "--eps", "0.15", "--backbone", "convnet")
    assert {(cell["eps"], cell["backbone"], cell["published"]) for cell in table["cells"]} == {(0.15, "convnet", None)}
    assert table["protocols"]["M:U"]["step_size"] == pytest.approx(0.035)
    assert table["departures"] == {}


def test_compare_runs_on_a_directory_with_spaces_in_its_names(images, method_path, workdir):
    assert len(plan_table(workdir, "compare", images)["tasks"]) == 6
    arguments = ["--rows", "ucat-srdc,both,tuned", "--tasks", "line art:night v1.2", "--method", method_path]
    table = run_cli("compare", images, *arguments, *TINY, "--workdir", workdir, "--json").json
    assert [(cell["row"], cell["column"], cell["n"]) for cell in table["cells"][::2]] == [
        (row, "line art:night v1.2", 6) for row in ("ucat-srdc", "both", "tuned", "constant")
    ]
    assert all(Path(file).exists() for file in table["files"])
    assert "Comparison on my images" in Path(run_cli("report", "--workdir", workdir).out.strip()).read_text()


def test_compare_refuses_an_unknown_benchmark_and_a_single_domain(images, tmp_path):
    with pytest.raises(api.UserError, match="Did you mean 'office31'"):
        api.compare("office-31", workdir=tmp_path / "work")
    with pytest.raises(api.UserError, match="class"):
        api.compare(images / DOMAINS[0], workdir=tmp_path / "work")


def test_compare_omits_images_that_two_domains_share(images):
    shutil.copy(images / DOMAINS[0] / "0/0.png", images / DOMAINS[1] / "0/copy.png")
    assert [domain.count("all") for domain in read_directory_benchmark(images, []).domains.values()] == [29, 30, 30]


def test_a_files_settings_are_typed_and_reach_its_method(method_path, tmp_path, workdir):
    assert Params(None, [], [method_path]).methods["constant"].search_ranges == {
        "constant.weight": SearchRange(0.1, 10, log=True)
    }
    arguments = ["table", 1, "--rows", "constant", "--tasks", "Hand:Print", *TINY, "--workdir", workdir, "--json"]
    for assignment, message in (("constant.wieght=2", "'constant.weight'"), ("constant.weight=high", "not a number")):
        assert message in run_cli(*arguments, "--method", method_path, "--set", assignment).error_output
    (tmp_path / "mine.yaml").write_text("{methods: [constant.py], profiles: {demo: {all: {constant: {weight: 5/2}}}}}")
    model = Path(run_cli(*arguments, "--params", tmp_path / "mine.yaml").json["cells"][0]["models"][0])
    assert json.loads(model.with_name("history.json").read_text())["rows"][0]["loss/constant"] == 2.5


def test_one_file_and_one_spec_give_a_row_under_every_protocol(method_path, monkeypatch):
    monkeypatch.setitem(registry.METHODS, "constant", method_file.load_file_spec(method_path))
    params = Params(None, ["constant.weight=3"])
    settings = params.resolve("paper", "office31/A:W")
    source, target, _ = catalog.get_benchmark("office31").values()
    for name in registry.PROTOCOLS:
        protocol = settings.build_protocol(name, source, target, 0)
        job = params.find_method("constant").build_job(protocol, settings.get_block("constant"))
        assert ("source" in job.data, protocol.list_departures(job)) == (not protocol.is_source_free, [])
        assert pickle.loads(pickle.dumps(job)).config.settings.weight == 3


@pytest.mark.parametrize(("row", "access"), [("ucat-srdc", "source-model"), ("supervised", "source-images")])
def test_a_spec_cannot_read_more_than_it_declares(tmp_path, row, access):
    model = subjects.create_experiment("ucat", "demo", [], Options("cpu", 1, tmp_path)).add_model(
        "embedded/Hand:Print", row, 0
    )
    with pytest.raises(ValueError, match="but its jobs read"):
        replace(registry.METHODS[row], access=access).build_job(model.protocol, model.settings.ucat)


def test_adapt_takes_a_method_file_and_the_epsilon_of_a_params_file(images, method_path, tmp_path, workdir):
    (tmp_path / "mine.yaml").write_text("profiles: {paper: {all: {ucat: {attack: {eps: 0.05}}}}}")
    arguments = ["--source", images / DOMAINS[0], "--target", images / DOMAINS[1], "--out", tmp_path / "out"]
    arguments += ["--method", method_path, "--params", tmp_path / "mine.yaml", *make_set_options("ucat.kl_weight=2")]
    result = run_cli("adapt", *arguments, *TINY, "--workdir", workdir, "--json")
    assert (result.json["method"], result.json["eps"]) == ("constant", 0.05)
    assert "ucat.kl_weight" in result.err


def test_shuffled_target_labels_change_only_the_oracles_weights(workdir, tmp_path, monkeypatch):
    def train_rows(directory):
        rows = "ucat-srdc,satft-quapl-adda,both,tuned,supervised"
        arguments = ["--rows", rows, "--tasks", "Hand:Print", *TINY, "--workdir", directory, "--json"]
        return read_model_bytes(run_cli("table", 1, *arguments).json)

    def select_shuffled_split(prepared, split, device):
        if split.domain.name == "print":
            prepared = replace(prepared, labels=np.random.default_rng(0).permutation(prepared.labels))
        return select_split(prepared, split, device)

    other_workdir = shutil.copytree(workdir, tmp_path / "other")
    expected, select_split = train_rows(workdir), splits.select_split
    monkeypatch.setattr(splits, "select_split", select_shuffled_split)
    assert [row for row, model in train_rows(other_workdir).items() if model != expected[row]] == ["supervised"]


def test_planning_imports_no_torch(images, method_path, tmp_path):
    program = f"""
import sys
from reproduce.cli import app
for command in (["table", "1", "--rows", "both,tuned"], ["compare", "pacs"], ["compare", {str(images)!r}]):
    options = ["--method", {str(method_path)!r}, "--seeds", "0", "--workdir", {str(tmp_path / "work")!r}]
    app([*command, *options, "--dry-run", "--json"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
