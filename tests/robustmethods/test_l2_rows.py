"""Under an L2 threat, every row either trains with L2 attacks or is refused."""

from functools import cache
from pathlib import Path

import pytest

from reproduce.experiment import Experiment
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from robustcore.attacks.norms import L2Ball, LinfBall
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError
from robustcore.training.step import StepRunner
from robustmethods.registry import METHODS, PROTOCOLS
from tests.methods import SETTINGS, build_method
from tests.support import CPU
from tests.test_step_contract import check_step_contract, use_public_convolutions  # noqa: F401 - an autouse fixture

WORKDIR = Path("/nonexistent")
LINF_ONLY_ROWS = {"certified"}


@cache
def load_params():
    return Params(None, [*SETTINGS, *(f"{name}.attack={{norm: l2, eps: 2, steps: 1}}" for name in PROTOCOLS)])


def plan_row(row):
    protocol_name, plan = METHODS[row].default_protocol, Plan(Store(WORKDIR))
    return Experiment(protocol_name, "demo", load_params(), DataPaths(WORKDIR), plan).add_model(
        "embedded/Hand:Print", row, 0
    )


@pytest.mark.parametrize("row", [row for row, spec in METHODS.items() if spec.is_robust_adaptation])
def test_row_attacks_in_l2_or_is_refused(row, monkeypatch):
    if row in LINF_ONLY_ROWS:
        with pytest.raises(UserError, match="norm"):
            plan_row(row)
        return
    model, radii, project = plan_row(row), [], L2Ball.project
    monkeypatch.setattr(L2Ball, "project", lambda ball, images: radii.append(float(ball.eps)) or project(ball, images))
    for name in ("build", "sample_offset", "compute_direction"):
        monkeypatch.delattr(LinfBall, name)
    runner = StepRunner(method := build_method(model.job.spec, CPU))
    runner.run(0)
    assert radii
    assert (model.protocol.threat.norm, method.model.threat.norm, method.model.threat.eps) == ("l2", "l2", 2)


def test_l2_attack_meets_the_step_contract():
    check_step_contract(build_method(plan_row("tuned").job.spec, CPU))
