"""Each row's logged losses over a few seeded steps, compared with the values in pinned_losses.json.

A refactoring must leave them unchanged. After a deliberate change to a method, regenerate the file with
`python -m tests.test_pinned_losses` and review its diff.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support import make_set_options, run_cli

PINNED_PATH = Path(__file__).with_name("pinned_losses.json")
# Convolution kernels round differently on other CPUs, and the sign of an attack gradient amplifies that.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.02, 0.002

BUDGET_KEYS = ["ucat.source", "ucat.target", "tuned.source", "tuned.teacher", "tuned.student"]
BUDGET_KEYS += [f"sourcefree.{stage}" for stage in ("source", "robust_source", "target", "robust_target")]
SETTINGS = [
    *(f"{key}={{epochs: 2, steps_per_epoch: 2, batch_size: 20}}" for key in BUDGET_KEYS),
    "compute.precision=fp32",
    "evaluation={steps: 1, audit_images: 1, curve_images: 1}",
    "ucat={source_augmentation: affine, target_augmentation: affine, eps_warmup: 0.75, switch_at: 0.5}",
    "ucat={attack: {steps: 2}, optimizer: {learning_rate: 0.001}, supervised_learning_rate: 0.001}",
    "sourcefree={augmentation: affine, eps_warmup: 0.75, attack: {steps: 2}, optimizer: {learning_rate: 0.0001}}",
    "tuned={source: {learning_rate: 0.0001}, teacher: {learning_rate: 0.0001}, student: {learning_rate: 0.0001}}",
    "tuned.search={pool: 1, visits: 2, warmup: 0.5}",
]
# A fixed threshold of 0.8 needs a source model that is already confident.
CONFIDENT_SOURCE = ["ucat.source.steps_per_epoch=15", "ucat.supervised_learning_rate=0.02"]
# An untrained network barely responds to the KL attack's start noise, so rounding decides the sign of some gradient
# entries. A second iteration would amplify that, and a large batch averages it out.
UCAT_KL_ATTACK = ["ucat.attack.steps=1"]
SOURCEFREE_KL_ATTACK = ["sourcefree.attack.steps=1", "sourcefree.robust_target.batch_size=200"]
CASES = {
    **{row: ("ucat", 2, row, UCAT_KL_ATTACK) for row in ("ucat-srdc", "ucat-adda", "lfat-srdc", "lfat-adda")},
    **{row: ("ucat", 2, row, []) for row in ("supervised", "tuned")},
    **{
        row: ("ucat", 2, row, CONFIDENT_SOURCE)
        for uda in ("srdc", "adda")
        for row in (f"satft-0.8-{uda}", f"satft-quapl-{uda}", f"satft-quapl-{uda}-src")
    },
    "ucat-srdc-adversarial-anchors": ("ucat", 5, "ucat-srdc-adversarial-anchors", UCAT_KL_ATTACK),
    **{
        row: ("sourcefree", 10, row, [])
        for row in ("both", "standard-source", "robust-source", "shot-robust", "adda-robust")
    },
    "no-pseudo-labels": ("sourcefree", 10, "no-pseudo-labels", SOURCEFREE_KL_ATTACK),
    "both-uneven-classes": ("sourcefree", 10, "both", ["sourcefree.uneven_classes=true"]),
    "oracle-70": ("sourcefree", 3, "oracle-70", []),
}


def measure_losses(case, workdir):
    """Return {job: {loss name: values of the first 4 steps}} for the row's last job and all its ancestors."""
    paper, table, row, settings = CASES[case]
    arguments = ["table", table, "--paper", paper, "--rows", row, "--profile", "demo", "--tasks", "Hand:Print"]
    document = run_cli(
        *arguments, *make_set_options(*SETTINGS, *settings), "--device", "cpu", "--workdir", workdir, "--json"
    ).json
    losses, pending = {}, [("model", Path(document["cells"][0]["models"][0]).parent)]
    while pending:
        job, directory = pending.pop()
        history = json.loads((directory / "history.json").read_text())["rows"][:4]
        names = sorted(name for name in history[0] if name.startswith("loss/"))
        losses[job] = {name: [float(f"{entry[name]:.7g}") for entry in history] for name in names}
        parents = json.loads((directory / "record.json").read_text())["parents"]
        pending += [(f"{job}.{role}", directory.with_name(key)) for role, key in parents.items()]
    return losses


@pytest.fixture(scope="module")
def shared_workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("pinned")


@pytest.mark.parametrize("case", CASES)
def test_losses_equal_the_pinned_values(case, shared_workdir):
    expected = {
        job: {name: pytest.approx(values, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE) for name, values in losses.items()}
        for job, losses in json.loads(PINNED_PATH.read_text())[case].items()
    }
    assert measure_losses(case, shared_workdir) == expected


if __name__ == "__main__":
    with TemporaryDirectory() as workdir:
        lines = [f"{json.dumps(case)}: {json.dumps(measure_losses(case, workdir), sort_keys=True)}" for case in CASES]
    PINNED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
