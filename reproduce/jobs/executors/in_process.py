"""The default executor: one job at a time, in this process and in the other ranks of its process group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from reproduce.jobs import runner
from reproduce.jobs.outcome import JobResult
from reproduce.jobs.plan import Job
from robustcore.data.paths import DataPaths
from robustcore.runtime import devices

T = TypeVar("T")


@dataclass
class InProcessExecutor:
    data_paths: DataPaths
    device: str
    job: Job | None = None

    def open_devices(self) -> list[str]:
        """Return the names of the devices that `--device` selects."""
        return devices.list_device_names(self.device)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def try_start(self, job: Job) -> bool:
        self.job = self.job or job
        return self.job is job

    def wait(self) -> list[tuple[Job, JobResult | None]]:
        job, self.job = self.job, None
        return [(job, runner.run_job(job, self.data_paths, self.device))] if job else []

    def close(self) -> None:
        self.job = None
