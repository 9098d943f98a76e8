import os
import shutil
from pathlib import Path

import pytest

# No test may reach a model hub, or a user's own data.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make gpu-check` tests the GPU.
os.environ["DVC_NO_ANALYTICS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["REPRODUCE_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "costs")
os.environ.pop("REPRODUCE_DATA", None)
os.environ.pop("REPRODUCE_WORKDIR", None)

from robustcore import load_model
from robustcore.data import cache, catalog, download, splits
from robustcore.data.paths import DataPaths
from robustcore.runtime import checkpoints
from tests.support import CPU, make_set_options, run_cli


@pytest.fixture(autouse=True)
def no_mirrors(monkeypatch):
    """Tests of downloading name a server of their own."""
    monkeypatch.setattr(download, "load_mirrors", lambda dataset: [])


@pytest.fixture
def checkpoint_each_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "INTERVAL_FACTOR", 0)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The work directory and the table of one real demo cell."""
    workdir = tmp_path_factory.mktemp("demo")
    arguments = [
        "--profile",
        "demo",
        "--tasks",
        "Hand:Print",
        "--rows",
        "ucat-srdc",
        *make_set_options("evaluation.audit_images=2"),
    ]
    return workdir, run_cli("table", 1, *arguments, "--workdir", workdir, "--device", "cpu", "--json").json


@pytest.fixture
def workdir(demo, tmp_path):
    """A work directory with an empty store, but the demo's prepared data."""
    shutil.copytree(demo[0] / "data", tmp_path / "work" / "data")
    return tmp_path / "work"


@pytest.fixture(scope="session")
def model_path(demo):
    return Path(demo[1]["cells"][0]["models"][0])


@pytest.fixture
def trained(model_path):
    return load_model(model_path)


@pytest.fixture(scope="session")
def printed(demo):
    """The test split that the trained model was scored on."""
    domain = catalog.get_benchmark("embedded")["Print"]
    prepared = cache.read_domain(DataPaths(demo[0]).get_prepared_directory(domain, 20))
    return splits.select_split(prepared, catalog.SplitSpec(domain, "test", 20, labelled=True), CPU)
