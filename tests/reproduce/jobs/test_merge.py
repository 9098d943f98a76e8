"""`reproduce import`."""

import os
import shutil

import numpy as np
import pytest

from reproduce import api
from reproduce.jobs import store as store_module
from tests.reproduce.jobs.support import capture_plan, store_stub_result
from tests.support import ONE_CELL, make_set_options, run_cli


@pytest.fixture
def plans(tmp_path, monkeypatch):
    """A finished plan in `theirs` and the same plan, with no results, in `ours`."""
    arguments = [*ONE_CELL, *make_set_options("ucat.margin=3"), "--workdir"]
    imported, local = (capture_plan(monkeypatch, *arguments, tmp_path / name) for name in ("theirs", "ours"))
    for job in imported.list_pending_jobs():
        store_stub_result(imported, job)
    return imported, local


def count_statuses(imported, local):
    result = api.import_workdir(imported.store.workdir, workdir=local.store.workdir)
    return {status: len(keys) for status, keys in result.items() if keys}


def test_import_is_repeatable_leaves_the_source_unchanged_and_survives_prune(plans):
    imported, local = plans
    files = sorted(imported.store.workdir.rglob("*"))
    assert [count_statuses(*plans) for _ in range(2)] == [{"imported": 4}, {"present": 4}]
    assert sorted(imported.store.workdir.rglob("*")) == files
    shutil.rmtree(imported.store.workdir)
    assert run_cli("prune", "--unused", "--yes", "--json", "--workdir", local.store.workdir).json["deleted"] == []
    assert not local.list_pending_jobs()


def test_interrupted_import_leaves_no_partial_job_finished(plans, monkeypatch):
    def copy_except_second_record(source, destination, copy=shutil.copyfile):
        if source.name == "record.json" and len(plans[1].list_pending_jobs()) == 3:
            raise KeyboardInterrupt
        copy(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(store_module.shutil, "copyfile", copy_except_second_record)
        assert run_cli("import", plans[0].store.workdir, "--workdir", plans[1].store.workdir).status == 130
    assert count_statuses(*plans) == {"present": 1, "imported": 3}


def test_finished_model_stays_and_gets_no_scores_of_another_model(plans):
    local = plans[1]
    source, target, *_ = local.jobs.values()
    for job in (source, target):
        store_stub_result(local, job)
    content = local.store.get_model_path(target.key).read_bytes()
    assert count_statuses(*plans) == {"present": 2, "conflicting": 2}
    assert local.store.get_model_path(target.key).read_bytes() == content


def test_children_of_a_parent_that_both_machines_trained_are_imported(plans):
    store_stub_result(plans[1], next(iter(plans[1].jobs.values())))
    assert count_statuses(*plans) == {"present": 1, "imported": 3}
    assert not plans[1].list_pending_jobs()


def test_corrupt_model_with_its_original_size_and_time_is_refused(plans):
    imported, local = plans
    path = imported.store.get_model_path(list(imported.jobs.values())[1].key)
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = run_cli("import", imported.store.workdir, "--workdir", local.store.workdir)
    assert (result.status, "1 imported, 3 damaged" in result.out) == (1, True)


def test_running_job_is_left_alone(plans):
    with plans[1].store.make_lock(list(plans[1].jobs.values())[1].key):
        assert count_statuses(*plans) == {"imported": 1, "running": 3}


def test_wrong_sources_are_refused(demo, workdir, tmp_path):
    assert "not a work directory" in run_cli("import", tmp_path, "--workdir", workdir).error_output
    assert "also the destination" in run_cli("import", demo[0], "--workdir", demo[0]).error_output
    with np.load(path := workdir / "data/embedded/print-20/index.npz") as index:
        arrays = dict(index)
    np.savez(path, labels=arrays["labels"][::-1], digests=arrays["digests"])
    assert "other images or labels" in run_cli("import", demo[0], "--workdir", workdir).error_output
