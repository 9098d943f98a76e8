"""Progress lines on redirected output, resumable feature extraction, and `--version`."""

import queue
from types import SimpleNamespace

import pytest
import torch

from reproduce.jobs import provenance, scheduler
from reproduce.jobs.outcome import Failure, Outcome
from robustcore.data.images import ImageDataset
from robustcore.models import frozen
from robustcore.runtime import checkpoints, terminal
from robustcore.runtime.resumable import checkpoint_passes
from tests.reproduce.jobs.support import capture_plan
from tests.support import ONE_CELL, make_random_dataset, make_small_model, run_cli


def test_progress_line_relays_the_log_of_a_running_worker(tmp_path, monkeypatch):
    plan, lines, seen = capture_plan(monkeypatch, *ONE_CELL, "--workdir", tmp_path), queue.Queue(), []
    job = plan.list_pending_jobs()[0]
    monkeypatch.setattr(terminal, "PROGRESS_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(terminal, "log_message", lines.put)
    monkeypatch.setattr(terminal.bar, "disable", True)

    def wait_for_relayed_line():
        plan.store.get_log_path(job.key).write_text(f"{terminal.PROGRESS_PREFIX}0.5 min: {job.name} 7/30\n")
        seen.extend(next([line] for line in (lines.get(timeout=30) for _ in range(3000)) if "7/30" in line))
        return [(job, Failure("stopped"))]

    executor = SimpleNamespace(try_start=lambda job: True, wait=wait_for_relayed_line)
    with terminal.show_progress() as bar:
        scheduler.run_jobs(plan, executor, bar, Outcome(), lambda: None)
    assert seen[0].endswith(f"Jobs 0/4; running {job.name} (7/30)")


def test_feature_extraction_resumes_after_its_last_checkpoint(tmp_path, monkeypatch):
    view, images, read_batch = frozen.FrozenView(make_small_model()), make_random_dataset(10).images, ImageDataset.batch
    monkeypatch.setattr(frozen, "get_inference_batch_size", lambda *arguments: 4)
    monkeypatch.setattr(checkpoints.CheckpointFile, "is_due", lambda self: True)
    expected, first_rows = view.embed_all(images), []

    def read_or_interrupt(self, indices, device):
        first_rows.append(int(indices[0]))
        if len(first_rows) == 5:
            raise KeyboardInterrupt
        return read_batch(self, indices, device)

    def run_two_passes():
        with checkpoint_passes(tmp_path):
            return view.predict_all(images), *view.embed_all(images)

    monkeypatch.setattr(ImageDataset, "batch", read_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_two_passes()
    assert all(map(torch.equal, run_two_passes(), (expected[1].argmax(dim=1), *expected)))
    assert first_rows == [0, 4, 8, 0, 4, 4, 8]


def test_version_names_the_commit_of_the_environment(monkeypatch):
    monkeypatch.setenv("REPRODUCE_COMMIT", "abc1234")
    monkeypatch.setattr(provenance, "describe_software", provenance.describe_software.__wrapped__)
    version = provenance.describe_software()["versions"]["robust-uda"]
    assert run_cli("--version").out == f"robust-uda {version} (commit abc1234)\n"
