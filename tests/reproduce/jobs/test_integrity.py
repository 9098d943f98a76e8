"""The store under damage, pruning, a full disk and concurrent commands."""

import errno
import io
import json
import os
import shutil
import sys
from contextlib import closing
from importlib import metadata

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reproduce import inventory
from reproduce.jobs import dependencies, leases, monitor, provenance, runner, tensorboard_links
from reproduce.jobs.scripts import Script
from robustcore.data.paths import DataPaths
from robustcore.runtime.files import write_json
from tests.reproduce.jobs.support import capture_plan, store_stub_result
from tests.support import ONE_CELL, make_set_options, run_cli


@pytest.fixture
def finished_plan(tmp_path, monkeypatch):
    plan = capture_plan(monkeypatch, *ONE_CELL, "--workdir", tmp_path)
    for job in plan.list_pending_jobs():
        store_stub_result(plan, job)
    assert not plan.list_pending_jobs()
    return plan


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("model.safetensors", lambda content: content[:-4]),
        ("model.safetensors", lambda content: content[:-4] + bytes(4)),
        ("record.json", lambda content: content[:20]),
    ],
)
def test_damaged_job_and_its_evaluations_run_again(finished_plan, name, corrupt):
    _, target, *evaluations = finished_plan.jobs.values()
    path = finished_plan.store.get_directory(target.key) / name
    path.write_bytes(corrupt(path.read_bytes()))
    assert finished_plan.list_pending_jobs() == [target, *evaluations]
    store_stub_result(finished_plan, target)  # With other weights.
    assert finished_plan.list_pending_jobs() == evaluations


def test_finishing_a_job_deletes_its_checkpoints(finished_plan):
    *_, evaluation = finished_plan.jobs.values()
    directory = finished_plan.store.get_directory(evaluation.key)
    (directory / "checkpoint-apgd.pt").touch()
    store_stub_result(finished_plan, evaluation)
    assert [path.name for path in directory.iterdir()] == ["record.json"]


def test_job_fails_in_a_process_whose_code_differs_from_its_key(tmp_path, monkeypatch):
    job = capture_plan(monkeypatch, *ONE_CELL, "--workdir", tmp_path).list_pending_jobs()[0]
    job.description["code"] = {"ucat.source": "digest before an edit"}
    assert "ucat.source changed" in runner.run_job(job, DataPaths(tmp_path), "cpu").message


def test_prune_keeps_leased_jobs_and_unrelated_directories(finished_plan, tmp_path, monkeypatch):
    (tmp_path / "store/summer-sales").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(leases, "_OWN_PREFIX", "lease-of-another-process")
        leases.lease_jobs(finished_plan)
    monkeypatch.setattr("reproduce.commands.prune.plan_everything", lambda *arguments, **options: [])
    command = ["prune", "--unused", "--yes", "--json", "--workdir", tmp_path]
    assert run_cli(*command).json["deleted"] == []
    next(tmp_path.glob("locks/lease-*.lock")).unlink()  # As if its process had been killed.
    assert len(run_cli(*command).json["deleted"]) == 4
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["summer-sales"]


def test_tensorboard_links_of_earlier_commands_stay(tmp_path, monkeypatch):
    expected = set()
    for kl_weight in (1, 2, 1):
        settings = make_set_options(f"ucat.kl_weight={kl_weight}")
        plan = capture_plan(monkeypatch, *ONE_CELL, *settings, "--workdir", tmp_path)
        tensorboard_links.link_runs(plan, "view")
        for job in plan.jobs.values():
            (events := plan.store.get_directory(job.key) / "tensorboard").mkdir(parents=True, exist_ok=True)
            expected.add(events.resolve())
    assert sorted(path.resolve() for path in tmp_path.rglob("*") if path.is_symlink()) == sorted(expected)


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_full_disk_while_logging_gives_a_message(workdir, monkeypatch):
    monkeypatch.setattr(monitor.RecordWriter, "flush", raise_disk_full)
    error_output = run_cli(*ONE_CELL, "--workdir", workdir).error_output
    assert ("No space left" in error_output, "Traceback" in error_output) == (True, False)


def test_full_disk_on_standard_output_gives_a_message(monkeypatch):
    class FullStream(io.StringIO):
        flush = raise_disk_full

        def close(self):
            pass

    monkeypatch.setattr("reproduce.cli.app", lambda prog_name: setattr(sys, "stdout", FullStream()))
    assert "No space left" in run_cli().error_output


def test_provenance_without_git_or_package_metadata(monkeypatch):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    monkeypatch.setenv("REPRODUCE_COMMIT", "abc1234")
    software = provenance.describe_software.__wrapped__()
    assert software["commit"] == "abc1234"
    assert software["versions"]["robust-uda"][0].isdigit()


def test_interrupted_evaluation_finds_its_checkpoint_again(finished_plan, tmp_path, monkeypatch):
    def evaluate_in_two_attempts(config, run, model, data):
        if not (checkpoint := run.checkpoint_directory / "checkpoint-test").exists():
            checkpoint.touch()
            raise SystemExit  # submitit exits like this at Slurm's time limit, after requeuing the job.
        return {"resumed": True}

    *_, job = finished_plan.jobs.values()
    shutil.rmtree(finished_plan.store.get_directory(job.key))
    monkeypatch.setattr("robustcore.evaluation.evaluator.evaluate_model", evaluate_in_two_attempts)
    monkeypatch.setattr(runner, "load_split", lambda *arguments: None)
    monkeypatch.setattr(runner.model_file, "load_model", lambda path: None)
    with pytest.raises(SystemExit):
        runner.run_job(job, DataPaths(tmp_path), "cpu")
    assert runner.run_job(job, DataPaths(tmp_path), "cpu") is True
    assert finished_plan.get_result(job) == {"resumed": True}


def test_tensorboard_reads_the_events(tmp_path):
    with closing(monitor.EventWriter(tmp_path)) as writer:
        writer.write_scalars({"step": 3, "loss/total": 0.5}, 3)
        (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/total")
    assert (event.step, event.value) == (3, 0.5)


def test_tensorboard_names_a_variant_by_its_differing_keys(tmp_path, monkeypatch):
    for margin in (1, 2):
        plan = capture_plan(monkeypatch, *ONE_CELL, *make_set_options(f"ucat.margin={margin}"), "--workdir", tmp_path)
        list(plan.jobs.values())[1].parameters = {"ucat.margin": margin, "ucat.optimizer.learning_rate": 0.01}
        tensorboard_links.link_runs(plan, "view")
        for job in plan.jobs.values():
            plan.store.begin(job.key, job.description | {"parameters": job.get_parameters()})
            (plan.store.get_directory(job.key) / "tensorboard").mkdir(exist_ok=True)
    names = {path.name for path in tmp_path.glob("tensorboard/view/**/ucat-srdc/*")}
    assert {"seed0", "seed0,ucat.margin=2", "seed0-apgd,ucat.margin=2"} <= names


def test_prune_keeps_the_jobs_of_a_document_until_it_is_deleted(finished_plan, tmp_path, monkeypatch):
    monkeypatch.setattr("reproduce.commands.prune.plan_everything", lambda *arguments, **options: [])
    keys = [job.key for job in finished_plan.jobs.values()]
    for path, listed in ((tmp_path / "tables/demo/sweep.json", keys[:2]), (tmp_path / "out/table.json", keys[2:])):
        write_json(path, {"provenance": {"keys": listed}})
    finished_plan.store.register_output(path)
    command = ["prune", "--unused", "--yes", "--json", "--workdir", tmp_path]
    assert run_cli(*command).json["deleted"] == []
    path.unlink()
    assert run_cli(*command).json["deleted"] == sorted(keys[2:])


def test_prune_keeps_a_row_of_the_other_paper(tmp_path, monkeypatch):
    plan = capture_plan(monkeypatch, "table", 1, "--profile", "demo", "--rows", "both", "--workdir", tmp_path)
    for job in plan.list_pending_jobs():
        store_stub_result(plan, job)
    tables = {"ucat": {1: inventory.load_tables()["ucat"][1]}}
    for name, value in {"load_tables": lambda: tables, "FIGURES": {"ucat": {}}, "PROFILES": ["demo"]}.items():
        monkeypatch.setattr(inventory, name, value)
    assert run_cli("prune", "--unused", "--yes", "--json", "--workdir", tmp_path).json["deleted"] == []


def test_results_on_pixels_of_an_earlier_decoder_are_marked_until_those_are_prepared_again(workdir, monkeypatch):
    manifest = workdir / "data/embedded/print-20/manifest.json"
    write_json(manifest, json.loads(manifest.read_text()) | {"decoder": "earlier"})
    with monkeypatch.context() as patch:
        patch.setattr(runner.prepare, "ensure_prepared", lambda *arguments: None)  # As if the raw data were gone.
        for trained_count in (2, 0):
            table = run_cli(*ONE_CELL, "--workdir", workdir).json
            assert (table["trained"], {cell["outdated"] for cell in table["cells"]}) == (trained_count, {True})
    assert run_cli("data", "embedded", "--profile", "demo", "--workdir", workdir).status == 0
    table = run_cli(*ONE_CELL, "--workdir", workdir).json
    assert (table["trained"], {cell["outdated"] for cell in table["cells"]}) == (1, {False})


def test_files_that_a_c_library_opens_are_dependencies(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\nfrom safetensors.torch import load_file, save_file\n"
        "def copy_prior(seed):\n    directory = Path(__file__).parent\n"
        "    save_file(load_file(directory / 'priors' / f'seed{seed}.safetensors'), directory / 'output.safetensors')\n"
    )
    (tmp_path / "priors").mkdir()
    for name in ("priors/seed0.safetensors", "output.safetensors", "setting.h5", "unrelated.safetensors"):
        save_file({"prior": torch.zeros(1)}, tmp_path / name)
        os.utime(tmp_path / name, (0, 0))
    script, recorded = Script.read(tmp_path / "mine.py"), {}
    with (
        dependencies.record_opened_files(script, ["setting.h5"], tmp_path / "work", recorded, lambda: None),
        script.import_definition("copy_prior") as copy_prior,
    ):
        copy_prior(0)
    assert set(recorded) == {"method:priors/seed0.safetensors", "method:setting.h5"}
    save_file({"prior": torch.ones(1)}, tmp_path / "priors/seed0.safetensors")
    assert list(dependencies.find_changed(recorded, script, tmp_path)) == ["method:priors/seed0.safetensors"]
