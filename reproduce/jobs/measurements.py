"""The results of `calibration`, cached per user. torch is imported only for a result that is not cached."""

import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from reproduce.jobs.estimate import Device, JobCost, JobProfile, NetworkProfile, Throughput, get_precision
from reproduce.jobs.executors.worker_process import WorkerProcess
from reproduce.jobs.plan import Job, hash_json
from robustcore.config import Network
from robustcore.runtime import code_hash
from robustcore.runtime.files import write_json
from robustcore.runtime.terminal import log_message

_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_MEASURING_MODULES = ("reproduce.jobs.calibration", "reproduce.jobs.estimate")


class Measurements:
    def __init__(self, call: Callable[..., Any] = lambda function, *arguments: function(*arguments)) -> None:
        """`call` runs a function of `calibration`, such as in the worker that will use the device."""
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.directory, self.call = Path(os.environ.get("REPRODUCE_CACHE") or user_cache / "robust-uda"), call
        self.version = hash_json([code_hash.get_module_digest(module) for module in _MEASURING_MODULES])[:8]
        self._values: dict[Path, Any] = {}

    def describe_device(self, name: str, refresh: bool = False, process_count: int = 1) -> Device | None:
        """Return the device that `--device` selects, or None for a GPU that this machine lacks."""
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        machine = [platform.node(), core_count, Path("/dev/nvidiactl").exists(), *map(os.getenv, _DEVICE_VARIABLES)]
        fields = self._measure("describe_device", [name, machine, process_count], name, refresh=refresh)
        return Device(*fields) if fields else None

    def list_gpus(self) -> list[Device]:
        """Return the GPUs of all machines that have used this cache."""
        entries = [self._read(path) for path in sorted(self.directory.glob(f"describe_device-{self.version}-*.json"))]
        return list(dict.fromkeys(Device(*fields[:3]) for fields in entries if fields and fields[1] == "cuda"))

    def count_costs(self, jobs: list[Job], count_training: bool = True) -> dict[Job, JobCost]:
        """Return the cost of each job, except of those that fail on random data."""
        costs, errors = {}, dict[str, str]()
        for job in jobs:
            network, fields = self._profile_network(job.spec.network), ()
            if count_training and job.spec.trains and job.spec.data:
                fields = self._measure("profile_job", _make_job_key(job), job)
            if isinstance(fields, str):
                errors.setdefault(fields, job.name)
            else:
                costs[job] = JobCost(job.spec, network, JobProfile(*fields))
        for error, name in errors.items():
            log_message(f"The cost of {name} is unknown, because it fails on random images: {error}", "yellow")
        return costs

    def get_throughput(self, job: Job, device: Device, device_name: str | None) -> Throughput | None:
        """Return the throughput of the job's network on `device`. Without `device_name`, only the cache is read."""
        network, precision = job.spec.network, get_precision(job.spec, device)
        key = [_make_network_key(network), precision, device.name]
        if device_name:
            flops = self._profile_network(network).forward_flops
            self._measure("time_network", key, network, flops, precision, device_name)
        fields = self._read(self._get_path("time_network", key))
        return Throughput(*fields) if fields else None

    def _profile_network(self, network: Network) -> NetworkProfile:
        return NetworkProfile(*self._measure("profile_network", _make_network_key(network), network))

    def _measure(self, function_name: str, key: object, *arguments: object, refresh: bool = False) -> Any:
        path = self._get_path(function_name, key)
        if refresh or self._read(path) is None:
            self._values[path] = value = self.call(_run_calibration, function_name, *arguments) or []
            if not isinstance(value, str):  # An error may have a cause outside the key, such as a missing file.
                with suppress(OSError):  # A read-only home directory only costs time.
                    write_json(path, value)
        return self._values[path]

    def _read(self, path: Path) -> Any:
        if path not in self._values:
            with suppress(OSError, ValueError):
                self._values[path] = json.loads(path.read_text())
        return self._values.get(path)

    def _get_path(self, function_name: str, key: object) -> Path:
        return self.directory / f"{function_name}-{self.version}-{hash_json(key)[:16]}.json"


def _run_calibration(function_name: str, *arguments: object) -> Any:
    from reproduce.jobs import calibration

    return getattr(calibration, function_name)(*arguments)


@contextmanager
def open_child_measurements() -> Iterator[Measurements]:
    """Yield measurements that run in a child process, which starts only for a result that is not cached."""
    workers: list[WorkerProcess] = []

    def call(function: Callable[..., Any], *arguments: object) -> Any:
        if not workers:
            workers.append(WorkerProcess())
        workers[0].submit(function, *arguments)
        return workers[0].receive()

    try:
        yield Measurements(call)
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()


def _make_network_key(network: Network) -> str:
    return f"{network.backbone.partition('.')[0]} at {network.size}"


def _make_job_key(job: Job) -> object:
    """Jobs that differ only in their seed and their domains share a profile."""
    settings = job.description["settings"]
    settings = settings | {"schedule": settings.get("schedule", {}) | {"steps_per_epoch": None}}
    code = [job.description[name] for name in ("stage", "code", "method_code")]
    return [code, settings, _make_network_key(job.spec.network), sorted(job.spec.data), sorted(job.parents)]
