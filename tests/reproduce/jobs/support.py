"""Plans of stub jobs, which train nothing."""

import torch
from safetensors.torch import save_file

from reproduce.jobs import launch
from tests.support import run_cli


def capture_plan(monkeypatch, *arguments):
    """Return the plan that a command builds."""
    plans = []
    with monkeypatch.context() as patch:
        patch.setattr(launch, "describe_plan", lambda plan, *arguments: plans.append(plan) or {})
        assert run_cli(*arguments, "--dry-run").status == 0
    return plans[0]


def store_stub_result(plan, job, **fields):
    plan.store.get_directory(job.key).mkdir(parents=True, exist_ok=True)
    if job.spec.trains:
        save_file({"weight": torch.rand(8)}, plan.store.get_model_path(job.key))
    record = {**job.description, "name": job.name, "finished": "2026", "seconds": 0, "result": {}}
    plan.store.finish(job.key, record | fields, None)
