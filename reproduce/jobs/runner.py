"""Running one job: under its lock, on every rank, and into the store."""

import pkgutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from filelock import Timeout

from reproduce.jobs import dependencies, provenance
from reproduce.jobs.monitor import TrainingMonitor, log_evaluation
from reproduce.jobs.outcome import Failure, JobResult
from reproduce.jobs.plan import Job, describe_settings
from reproduce.jobs.store import Record, Store
from reproduce.settings.params_file import flatten
from robustcore.data import cache, prepare, splits
from robustcore.data.catalog import SplitSpec
from robustcore.data.paths import DataPaths
from robustcore.errors import TrainingError, UserError
from robustcore.models import backbones, model_file
from robustcore.models.classifier import Classifier
from robustcore.runtime import code_hash, devices, distributed, randomness
from robustcore.runtime.files import PARTIAL_SUFFIX
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.runtime.resumable import checkpoint_passes
from robustcore.runtime.sources import import_from_snapshot
from robustcore.runtime.terminal import log_message, log_progress
from robustcore.training import loop
from robustcore.training.method import Method, RunContext


def fetch_inputs(pending: list[Job], data_paths: DataPaths) -> None:
    """Prepare all data and download all weights, so that a missing input stops the command before any training."""
    specs = [job.spec for job in pending]
    required = [split for spec in specs for split in [*spec.data.values(), spec.monitor and spec.monitor.data] if split]
    with isolate_torch_state(torch.device("cpu")):
        prepare.ensure_prepared([(split.domain, split.size) for split in required], data_paths)
        for network in dict.fromkeys(job.spec.network for job in pending if job.creates_network):
            backbones.create_backbone(network.backbone, network.weights, network.size)


def run_job(job: Job, data_paths: DataPaths, device: str) -> JobResult:
    """Run the job, unless another command has finished it meanwhile."""
    store = Store(data_paths.workdir)
    lock = store.make_lock(job.key)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log_message(f"Waiting for another command, which is running {job.name}")
        lock.acquire()
    try:
        if store.is_finished(job.key):
            return False
        for partial_file in store.get_directory(job.key).glob(f"*{PARTIAL_SUFFIX}"):
            partial_file.unlink()
        distributed.run_on_all_ranks(_execute, job, data_paths, device)
    except Exception as error:
        if distributed.is_desynchronized():
            raise
        if isinstance(error, TrainingError):
            store.record_training_error(job.key, str(error))
        return Failure.from_exception(error, store.get_log_path(job.key))
    finally:
        lock.release()
    return True


def load_split(data: SplitSpec, data_paths: DataPaths, device: torch.device) -> Any:
    return splits.select_split(
        cache.read_domain(data_paths.get_prepared_directory(data.domain, data.size)), data, device
    )


@contextmanager
def import_entry_point(job: Job) -> Iterator[Any]:
    """Yield the class or function of the job's stage, from the source that its key hashes."""
    with import_from_snapshot():
        if job.script:
            with job.script.import_definition(job.spec.stage.entry_point.rpartition(":")[2]) as definition:
                yield definition
        else:
            yield pkgutil.resolve_name(job.spec.stage.entry_point)


def _check_key_is_current(job: Job, store: Store) -> None:
    """A process that started after an edit, such as a Slurm job, has other inputs than those that the key hashes."""
    changed = [name for name, digest in job.description["code"].items() if code_hash.get_module_digest(name) != digest]
    changed += dependencies.find_changed(store.get_dependencies(job.key), job.script, store.workdir)
    if describe_settings(job.spec.config) != job.description["settings"]:
        changed.append("the weights file")
    changed += [
        str(store.get_model_path(parent.key)) for parent in job.parents.values() if not store.is_finished(parent.key)
    ]
    if changed:
        raise UserError(f"{', '.join(changed)} changed after this command started. Run the command again.")


def _execute(job: Job, data_paths: DataPaths, device_name: str) -> None:
    spec, store, start_time = job.spec, Store(data_paths.workdir), time.monotonic()
    directory, device = store.get_directory(job.key), devices.choose_device(device_name)
    _check_key_is_current(job, store)
    record: Record = {"key": job.key, "name": job.name, **job.description, "parameters": job.get_parameters()}
    pixel_directories = [data_paths.get_prepared_directory(split.domain, split.size) for split in spec.data.values()]
    record["dependencies"] = store.get_dependencies(job.key)
    record["dependencies"] |= dependencies.hash_outdated_pixels(pixel_directories, store.workdir)
    is_main_rank = distributed.get_rank() == 0

    def save_description() -> None:
        if is_main_rank:
            store.begin(job.key, record)

    with isolate_torch_state(device), log_progress(), ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        if job.script:
            settings = dict(flatten(job.description["settings"])).values()
            stack.enter_context(
                dependencies.record_opened_files(
                    job.script, settings, store.workdir, record["dependencies"], save_description
                )
            )
        entry_point = stack.enter_context(import_entry_point(job))
        run = RunContext(spec.seed, device, checkpoint_directory=directory)
        inputs = {role: load_split(split, data_paths, device) for role, split in spec.data.items()}
        inputs |= {
            role: model_file.load_model(store.get_model_path(parent.key)) for role, parent in job.parents.items()
        }
        save_description()
        randomness.reseed(device, spec.seed, "start")
        with checkpoint_passes(directory):
            output = entry_point(spec.config, run, **inputs)
        if job.creates_network and (hub_weights := dependencies.hash_hub_weights(spec.network)):
            record["dependencies"].update(hub_weights)
            save_description()

        history, method = None, output if isinstance(output, Method) else None
        if not is_main_rank:
            if method:
                loop.fit(method, directory / "checkpoint.pt", loop.Monitor())
            return
        if method:
            data = (
                load_split(spec.monitor.data, data_paths, device).sample(spec.monitor.images) if spec.monitor else None
            )
            with closing(
                TrainingMonitor(job.name, directory, RunContext(spec.seed, device), data, start_time)
            ) as monitor:
                history = loop.fit(method, directory / "checkpoint.pt", monitor)
            output, start_time = method.model, monitor.start_time
        if isinstance(output, Classifier):
            output.record_preprocessing(spec.data.values())
            model_file.save_model(output, store.get_model_path(job.key))
            output = history[-1] if history else {}
        elif "scores" in output:
            with distributed.run_locally():
                log_evaluation(job, directory, output, inputs["model"], inputs["data"], RunContext(spec.seed, device))
    record |= provenance.describe_execution(device, method, time.monotonic() - start_time)
    store.finish(job.key, record | {"result": output}, history)
