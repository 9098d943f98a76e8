"""The executors: in process, --jobs, and --slurm with stub Slurm commands."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from robustcore.runtime import devices
from tests.support import ONE_CELL, TINY, make_set_options, read_model_bytes, run_cli, start_cli, wait_for_json
from ucat import source

TWO_ROWS = ["table", 1, "--tasks", "Hand:Print", "--rows", "ucat-srdc,supervised", *TINY, "--json"]


def test_a_failed_job_stops_only_its_dependants_and_its_log_is_named(workdir, monkeypatch):
    monkeypatch.setattr(source, "batch_pair_loss", lambda *_: 1 / 0)
    result = run_cli(*TWO_ROWS, "--workdir", workdir)
    assert result.status == 1
    assert "robust-source/seed0 failed: ZeroDivisionError" in result.err
    assert "3 jobs did not run" in result.err
    assert "1 / 0" in Path(result.err.split("Its log: ")[1].splitlines()[0]).read_text()
    monkeypatch.undo()
    assert run_cli(*TWO_ROWS, "--workdir", workdir).json["trained"] == 2  # The supervised row was kept.


def test_jobs_give_the_models_of_a_plain_run(workdir, tmp_path):
    with devices.limit_threads(1):
        plain = run_cli(*TWO_ROWS, "--workdir", shutil.copytree(workdir, tmp_path / "plain")).json
        parallel = run_cli(*TWO_ROWS, "--workdir", workdir, "--jobs", 2).json
    assert parallel["trained"] == 3
    assert read_model_bytes(parallel) == read_model_bytes(plain)


def start_busy_workers(workdir, *arguments):
    process = start_cli(*TWO_ROWS, *arguments, "--workdir", workdir, "--jobs", 2, "--yes")
    while len(list(workdir.glob("store/*/tensorboard"))) < 2 and process.poll() is None:
        time.sleep(0.05)
    return process, [
        child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())
    ]


def test_a_killed_worker_fails_one_job_and_the_others_continue(workdir):
    process, workers = start_busy_workers(
        workdir, *make_set_options("ucat.source.epochs=20", "ucat.target.steps_per_epoch=60")
    )
    workers[0].kill()
    err = process.communicate(timeout=600)[1]
    assert process.returncode == 1
    assert err.count("Its log: ") == 1
    assert "Its process was killed" in err
    assert "seed0-apgd: " in err


@pytest.mark.parametrize("signal_method", ["kill", "terminate"])
def test_workers_end_with_their_command(workdir, signal_method):
    process, workers = start_busy_workers(
        workdir, *make_set_options("ucat.source.epochs=9999", "ucat.target.epochs=9999")
    )
    getattr(process, signal_method)()
    if signal_method == "terminate":  # `timeout` signals the command, and then its whole process group.
        time.sleep(0.01)
        process.terminate()
    out = process.communicate(timeout=120)[0]
    if signal_method == "terminate":
        assert (process.returncode, json.loads(out)["finished"]) == (130, False)
        assert list(workdir.glob("tables/demo/ucat-1*.json"))
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 5)[1])


_SBATCH = """#!/bin/bash
id=$(( $(ls "$CLUSTER" | grep -c script) + 1 ))
cp "$1" "$CLUSTER/$id.script"
env > "$CLUSTER/$id.environment"
grep -q partition=nowhere "$1" && { echo "sbatch: error: invalid partition specified" >&2; exit 1; }
log=$(grep -m1 -oP '(?<=--output=).*' "$1")
SLURM_JOB_ID=$id bash "$CLUSTER/$id.script" > "${log/\\%j/$id}" 2>&1 &
echo "Submitted batch job $id"
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Starts each job at once. `make slurm-check` uses the real Slurm."""
    directory = tmp_path / "cluster"
    directory.mkdir()
    for name, text in {"sbatch": _SBATCH, "srun": '#!/bin/sh\nshift 3; exec "$@"', "squeue": "#!/bin/sh"}.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    monkeypatch.setenv("CLUSTER", str(directory))
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    return directory


def test_slurm_gets_one_submission_per_job_with_the_settings(workdir, cluster):
    arguments = [
        "table",
        10,
        "--paper",
        "sourcefree",
        "--rows",
        "source-only",
        "--tasks",
        "Hand:Print",
        *TINY,
        "--json",
    ]
    arguments += make_set_options(
        "slurm={partition: short, account: lab, time: '2:00:00', cpus: 1, options: [qos=low]}"
    )
    table = wait_for_json(start_cli(*arguments, "--slurm", "--workdir", workdir))
    assert (table["trained"], table["finished"], len(list(cluster.glob("*.script")))) == (1, True, 2)
    script = (cluster / "1.script").read_text()
    assert all(
        f"#SBATCH --{part}" in script for part in ("partition=short", "account=lab", "time=120", "qos=low", "requeue")
    )
    assert "gres" not in script
    assert sys.executable in script
    assert all("Job completed" in log.read_text() for log in workdir.glob("logs/*.log"))


def test_submission_inside_a_slurm_job_inherits_only_site_defaults(workdir, cluster, monkeypatch):
    for name in ("SLURM_MEM_PER_NODE", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    run_cli(*ONE_CELL, "--slurm", *make_set_options("slurm.partition=nowhere"), "--workdir", workdir)
    lines = (cluster / "1.environment").read_text().splitlines()
    assert {line for line in lines if line.startswith(("SLURM_", "SBATCH_"))} == {"SLURM_CONF=1", "SBATCH_ACCOUNT=1"}
    assert os.environ["SLURM_MEM_PER_NODE"] == "1"


def test_a_job_that_slurm_refuses_is_a_user_error(workdir, cluster):
    assert (
        "invalid partition"
        in run_cli(
            *ONE_CELL, "--slurm", *make_set_options("slurm.partition=nowhere"), "--workdir", workdir
        ).error_output
    )


@pytest.mark.parametrize(
    ("environment", "expected"), [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_cli_limits_openmp_spinning_unless_it_is_configured(environment, expected):
    with mock.patch.dict(os.environ, environment, clear=True):
        run_cli("--help")
        assert os.environ.get("GOMP_SPINCOUNT") == expected
