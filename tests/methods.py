"""Build the method of every distinct training job of the registered rows, on random images and random parents."""

import pkgutil
from pathlib import Path

import torch

from reproduce.experiment import Experiment
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from robustcore.data.images import LabelledDataset
from robustcore.data.paths import DataPaths
from robustcore.runtime import randomness
from robustcore.training.method import RunContext
from robustmethods.registry import METHODS
from tests.support import BUDGET_KEYS, make_random_dataset, make_small_model

# 9 steps that cross epsilon's warm-up, two epoch boundaries, a relabelling and the reuse of the student's pool.
SETTINGS = [
    *(f"{key}={{epochs: 3, steps_per_epoch: 3, batch_size: 10}}" for key in BUDGET_KEYS),
    "ucat={source_augmentation: affine, target_augmentation: crop-flip, eps_warmup: 0.6, switch_at: 0.5}",
    "ucat.attack.steps=2",
    "sourcefree={augmentation: affine, eps_warmup: 0.6, attack: {steps: 2}}",
    "tuned.search={pool: 1, visits: 2, warmup: 0.6}",
    "certified={epochs: 3, steps_per_epoch: 3, batch_size: 10, warmup: 0.6}",
    # Narrow layers, since those of the defaults cost more than the small backbone.
    *(f"{row}.discriminator_dim=16" for row in ("dann", "at-uda", "dart")),
    "mdd.bottleneck_dim=16",
    "tarot={bottleneck_dim: 16, hidden_dim: 24}",
]


def plan_training_jobs():
    """Return the specs of all rows' training jobs, by a name that is unique."""
    workdir, specs = Path("/nonexistent"), {}
    plan = Plan(Store(workdir))
    for extra_setting in ("sourcefree.uneven_classes=false", "sourcefree.uneven_classes=true"):
        params = Params(None, [*SETTINGS, extra_setting])
        for row, spec in METHODS.items():
            Experiment(spec.default_protocol, "demo", params, DataPaths(workdir), plan).add_model(
                "embedded/Hand:Print", row, 0
            )
    for job in plan.jobs.values():
        if getattr(job.spec.config, "schedule", None):
            name = job.name.split("/")[2]
            specs[f"{name}-{len(specs)}" if name in specs else name] = job.spec
    return specs


def build_method(spec, device, precision="fp32", confident=True):
    """With `confident`, the parents predict class 0 with a confidence that passes any threshold."""
    inputs = {}
    for seed, (role, split) in enumerate(spec.data.items()):
        data = make_random_dataset(24, size=split.size, seed=seed)
        inputs[role] = (
            LabelledDataset(data.images, data.labels.to(device), data.classes) if split.labelled else data.images
        )
    for role, parent in spec.parents.items():
        head = getattr(parent.find_initial_job().config, "head", "linear")
        inputs[role] = make_small_model(backbone=parent.network.backbone, head=head, size=parent.network.size).eval()
        with torch.no_grad():
            inputs[role].head.bias[0] += 5 * confident
    schedule = spec.config.schedule
    config = spec.config.copy_with(schedule=schedule.copy_with(compute=schedule.compute.copy_with(precision=precision)))
    randomness.reseed(device, 0)
    return pkgutil.resolve_name(spec.stage.entry_point)(config, RunContext(0, device), **inputs)
