"""Plan the jobs of a later method at a tiny budget."""

from functools import cache
from pathlib import Path

from reproduce.experiment import Experiment
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from robustcore.data.paths import DataPaths
from tests.methods import SETTINGS

TASK = "embedded/Hand:Print"


@cache
def create_experiment(*settings):
    workdir = Path("/nonexistent")
    return Experiment("ucat", "demo", Params(None, [*SETTINGS, *settings]), DataPaths(workdir), Plan(Store(workdir)))


def plan_row(row, *settings):
    return create_experiment(*settings).add_model(TASK, row, seed=0).job
