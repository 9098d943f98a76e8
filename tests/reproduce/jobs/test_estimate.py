"""The counts of a job's work, the dry run's costs, and consent to long runs."""

import pytest
import torch

from reproduce.jobs import calibration, launch
from reproduce.jobs.estimate import Device, JobCost, JobProfile, NetworkProfile, Throughput, estimate_seconds
from robustcore.errors import UserError
from tests.reproduce.jobs.support import capture_plan
from tests.support import ONE_CELL, TINY, make_set_options, run_cli

CPU = Device("test", "cpu", "fp32")
PHOTO_CELL = ["table", 2, "--rows", "ucat-srdc", "--tasks", "A:W", "--seeds", 0]
WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.mark.parametrize(
    "selection",
    [
        [1, "--rows", "ucat-srdc,ucat-adda,satft-quapl-srdc,tuned"],
        [5, "--paper", "sourcefree", "--rows", "both"],
    ],
)
def test_each_stage_runs_on_random_data(tmp_path, monkeypatch, selection):
    plan = capture_plan(monkeypatch, "table", *selection, "--tasks", "Hand:Print", *TINY, "--workdir", tmp_path)
    random_state = torch.get_rng_state()
    for job in plan.list_pending_jobs():
        if job.spec.trains:
            assert calibration.profile_job(job).step_work[0] >= 3, job.name
    assert torch.equal(torch.get_rng_state(), random_state)


def test_counted_passes_of_ucat_equal_those_of_its_algorithm(tmp_path, monkeypatch):
    source, target, *_ = capture_plan(monkeypatch, *PHOTO_CELL, "--workdir", tmp_path).list_pending_jobs()
    assert calibration.profile_job(source).step_work[0] == pytest.approx(2 * 10 + 3)
    profile = calibration.profile_job(target)
    assert (profile.step_work[0], profile.trained_batch_count) == pytest.approx((1 + 2 * 10 + 3 * 3, 3))
    # SRDC embeds both domains in each of 250 epochs, after one pass for the anchors and one for the pseudo-labels.
    # Every later `before_step` is counted as the last one, so the single relabelling is omitted.
    passes = {role: work[0] for role, work in profile.data_work.items()}
    assert passes == pytest.approx({"source": 251, "target": 251, "calibration": 1})


def test_steps_with_whole_data_set_passes_are_found():
    layer = torch.nn.Identity()
    assert calibration._find_steps_with_passes(lambda step: step % 3 or layer(step), range(1, 10)) == [3, 6, 9]
    assert layer(1) == 1


def test_time_adds_flops_and_calls_and_divides_among_independent_jobs(tmp_path, monkeypatch):
    settings = make_set_options("ucat.source={epochs: 10, steps_per_epoch: 100}", "evaluation.curve_images=1")
    arguments = ["table", 1, "--rows", "ucat-srdc", "--tasks", "M:U", *settings, "--workdir", tmp_path]
    jobs = [job for job in capture_plan(monkeypatch, *arguments).list_pending_jobs() if job.spec.kind == "source"]
    network, profile = NetworkProfile(10, 1, 1, 1, {"cpu": 256}), JobProfile((3, 2), {"data": (1, 0)}, call_count=2)
    costs = {job: JobCost(job.spec, network, profile) for job in jobs}
    expected = (1000 * 128 * 32 + jobs[0].spec.data["data"].count * 10) / 100 + 2000 * 5
    for concurrency, factor in ((1, 3), (8, 1)):
        seconds = estimate_seconds(costs, CPU, lambda job: Throughput(100, 5), concurrency)
        assert seconds == pytest.approx(factor * expected, rel=0.01)


@WITHOUT_GPU
def test_dry_run_gives_each_rows_cost_and_no_cpu_time_for_a_gpu(tmp_path):
    result = run_cli(*PHOTO_CELL, "--device", "cuda", "--dry-run", "--json", "--workdir", tmp_path)
    (row,), estimate = result.json["estimate"]["rows"], result.json["estimate"]
    assert row == {"row": "ucat-srdc", **estimate["total"]}
    assert row["flops"] / row["optimizer_steps"] == pytest.approx(26 * 93 * 8.2e9, rel=0.25)
    assert 10e9 < row["peak_memory_bytes"] < 40e9
    assert row["disk_bytes"] > 2 * 94e6
    assert all(device["basis"].startswith("assumed") for device in estimate["devices"])
    assert result.json["estimated_seconds"] == row["seconds"]["NVIDIA H100"]
    assert ("NVIDIA H100" in result.err, "CPU" in result.err) == (True, False)


def test_dry_run_times_this_machine_and_repeats_from_the_cache(tmp_path, monkeypatch):
    command = [*ONE_CELL, "--dry-run", "--workdir", tmp_path]
    first = run_cli(*command).json["estimate"]
    assert first["devices"][0]["basis"] == "measured on this machine"
    for name in ("describe_device", "profile_job", "profile_network", "time_network"):
        monkeypatch.delattr(calibration, name)
    assert run_cli(*command).json["estimate"] == first


def test_method_that_fails_on_random_data_has_steps_but_no_flops(tmp_path):
    source = "from robustcore.custom import CustomMethod\nclass Broken(CustomMethod):\n    def prepare(self): 1 / 0\n"
    (tmp_path / "broken.py").write_text(source)
    result = run_cli(*ONE_CELL, "--method", tmp_path / "broken.py", "--dry-run", "--workdir", tmp_path)
    rows = {row["row"]: row for row in result.json["estimate"]["rows"]}
    assert (rows["broken"]["flops"], rows["broken"]["optimizer_steps"]) == (None, 34)
    assert rows["ucat-srdc"]["flops"] > 0
    assert "ZeroDivisionError" in result.err


@pytest.mark.parametrize(
    ("hours", "options", "starts"),
    [
        (0.5, {}, True),
        (2, {}, False),
        (2, {"unattended": True}, True),
        (25, {"unattended": True}, False),
        (1000, {"unattended": True, "yes": True}, True),
    ],
)
def test_long_run_needs_consent(monkeypatch, hours, options, starts):
    monkeypatch.setattr("sys.stdin.isatty", lambda: "unattended" in options)
    arguments = [], 3600 * hours, launch.ExecutorOptions(**options), "--rows"
    if starts:
        launch._require_consent(*arguments)
    else:
        with pytest.raises(UserError, match="yes=True"):
            launch._require_consent(*arguments)
