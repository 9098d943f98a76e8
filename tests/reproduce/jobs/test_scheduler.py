"""The order of jobs, and how they share a GPU. The workers are stubs."""

from unittest import mock

import pytest

from reproduce.jobs import scheduler
from reproduce.jobs.executors import workers
from reproduce.jobs.outcome import Failure, Outcome
from robustcore.data.paths import DataPaths
from tests.reproduce.jobs.support import capture_plan, store_stub_result
from tests.support import TINY


def test_first_seed_and_evaluations_run_first(tmp_path, monkeypatch):
    selection = ["--tasks", "Hand:Print", "--rows", "ucat-srdc,supervised", "--seeds", "5,1"]
    plan, started = capture_plan(monkeypatch, "table", 1, *selection, *TINY, "--workdir", tmp_path), []

    class SerialExecutor:
        def try_start(self, job):
            if is_idle := not started or plan.is_finished(started[-1]):
                started.append(job)
            return is_idle

        def wait(self):
            store_stub_result(plan, started[-1])
            return [(started[-1], True)]

    scheduler.run_jobs(plan, SerialExecutor(), mock.Mock(), Outcome(), lambda: None)
    assert [job.spec.seed for job in started] == [5] * 7 + [1] * 7
    assert [job.spec.trains for job in started[:7]] == [True, True, False, False, True, False, False]


@pytest.fixture
def photo_jobs(tmp_path, monkeypatch):
    plan = capture_plan(monkeypatch, "table", 2, "--rows", "ucat-srdc", "--tasks", "A:W", "--workdir", tmp_path)
    return plan, [job for job in plan.jobs.values() if job.spec.kind == "adapt"]


def open_stub_pool(monkeypatch, workdir, free_bytes):
    monkeypatch.setattr(workers, "WorkerProcess", mock.Mock)
    pool = workers.WorkerPoolExecutor(DataPaths(workdir), "cuda", 4)
    pool.slots[0].worker.receive.side_effect = [["cuda:0"], free_bytes]
    pool.open_devices()
    pool.slots[0].worker.receive.side_effect = None
    return pool


def finish_first_slot(monkeypatch, pool, result):
    pool.slots[0].worker.receive.return_value = result
    monkeypatch.setattr(workers.connection, "wait", lambda connections: [pool.slots[0].worker.connection])
    return pool.wait()


@pytest.mark.parametrize(("free_bytes", "expected"), [(1e9, 1), (40e9, 1), (70e9, 2), (200e9, 3)])
def test_free_memory_limits_the_jobs_on_a_gpu(photo_jobs, tmp_path, monkeypatch, free_bytes, expected):
    pool = open_stub_pool(monkeypatch, tmp_path, free_bytes)
    assert sum(map(pool.try_start, photo_jobs[1])) == expected


def test_measured_peak_replaces_the_assumed_one(photo_jobs, tmp_path, monkeypatch):
    (plan, jobs), pool = photo_jobs, open_stub_pool(monkeypatch, tmp_path, 40e9)
    pool.try_start(jobs[0])
    store_stub_result(plan, jobs[0].parents["start"])
    store_stub_result(plan, jobs[0], peak_device_memory_gb=10)
    finish_first_slot(monkeypatch, pool, True)
    assert all(map(pool.try_start, jobs[1:]))


def test_out_of_memory_is_retried_only_after_sharing_a_gpu(photo_jobs, tmp_path, monkeypatch):
    first, second, _ = photo_jobs[1]
    failure = Failure("OutOfMemoryError: CUDA out of memory.")
    for jobs, expected in (([first], failure), ([first, second], None)):
        pool = open_stub_pool(monkeypatch, tmp_path, 70e9)
        assert all(map(pool.try_start, jobs))
        assert finish_first_slot(monkeypatch, pool, failure) == [(first, expected)]
    assert not pool.try_start(first)
