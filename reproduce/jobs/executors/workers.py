"""The executor of `--jobs N`: persistent workers, each with a GPU or a fraction of the CPU's threads.

Every use of a device happens in a worker, so the parent holds no CUDA context.
"""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any, TypeVar

from reproduce.jobs.executors import worker_process
from reproduce.jobs.executors.gpu_memory import GpuMemoryBudget
from reproduce.jobs.executors.worker_process import WorkerProcess
from reproduce.jobs.outcome import Failure, JobResult
from reproduce.jobs.plan import Job
from reproduce.jobs.store import Store
from robustcore.data.paths import DataPaths
from robustcore.runtime.terminal import log_message

T = TypeVar("T")


@dataclass
class _Slot:
    worker: WorkerProcess
    device: str = "cpu"
    job: Job | None = None
    has_used_device: bool = False  # A process keeps its CUDA context between jobs.
    has_shared_device: bool = False  # True if another job ran on the device during `job`.


class WorkerPoolExecutor:
    def __init__(self, data_paths: DataPaths, device: str, worker_count: int) -> None:
        """Start all workers, which import torch in parallel with the caller."""
        self.data_paths, self.device, self.store = data_paths, device, Store(data_paths.workdir)
        self.slots = [_Slot(WorkerProcess()) for _ in range(worker_count)]
        self.memory = GpuMemoryBudget()

    def open_devices(self) -> list[str]:
        """Assign the workers to the devices of `--device` in turn, and return the names of those devices."""
        from robustcore.runtime import devices

        names = self.call(devices.list_device_names, self.device)
        for index, slot in enumerate(self.slots):
            slot.device = names[index % len(names)]
        gpu_slots = [slot for slot in self.slots[: len(names)] if slot.device != "cpu"]
        for slot in gpu_slots:
            self._submit(slot, worker_process.measure_free_memory, slot.device)
        self.memory.free_bytes = {slot.device: slot.worker.receive() for slot in gpu_slots}
        return names

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function in the first worker, before any job has started."""
        self._submit(self.slots[0], function, *arguments)
        return self.slots[0].worker.receive()

    def try_start(self, job: Job) -> bool:
        idle_slots = [slot for slot in self.slots if slot.job is None]
        for slot in sorted(idle_slots, key=lambda slot: len(self._list_busy_slots(slot.device))):
            busy_slots = self._list_busy_slots(slot.device)
            process_count = sum(s.has_used_device or s is slot for s in self.slots if s.device == slot.device)
            if self.memory.has_capacity(slot.device, [job, *(s.job for s in busy_slots if s.job)], process_count):
                if not slot.worker.process.is_alive():
                    slot.worker = WorkerProcess()
                slot.job = job
                for other in [slot, *busy_slots]:
                    other.has_shared_device = bool(busy_slots)
                self._submit(slot, worker_process.run_logged_job, job, self.data_paths, slot.device)
                return True
        return False

    def wait(self) -> list[tuple[Job, JobResult | None]]:
        running = {slot.worker.connection: (slot, slot.job) for slot in self.slots if slot.job}
        ended = connection.wait(list(running))
        return [(job, self._collect_result(slot, job)) for pipe, (slot, job) in running.items() if pipe in ended]

    def close(self) -> None:
        for slot in self.slots:
            slot.worker.process.kill()  # A job's files are consistent at every moment.
        for slot in self.slots:
            slot.worker.process.join()

    def _collect_result(self, slot: _Slot, job: Job) -> JobResult | None:
        slot.job = None
        try:
            result: JobResult = slot.worker.receive()
        except ChildProcessError as error:
            result = Failure(str(error))
        if not isinstance(result, Failure):
            if peak_gb := self.store.read_record(job.key).get("peak_device_memory_gb"):
                self.memory.record_peak(job, peak_gb * 1e9)
        elif slot.device != "cpu" or not slot.worker.process.is_alive():
            # A CUDA error leaves the context unusable. `try_start` replaces the process.
            slot.worker.process.kill()
            slot.worker.process.join()
            slot.has_used_device = False
            if result.is_out_of_memory and slot.has_shared_device:
                self.memory.record_out_of_memory(job)
                log_message(f"{job.name} ran out of memory on {slot.device}. It resumes when more is free.")
                return None
        return result

    def _list_busy_slots(self, device: str) -> list[_Slot]:
        return [slot for slot in self.slots if slot.job and slot.device == device]

    def _submit(self, slot: _Slot, function: Callable[..., Any], *arguments: Any) -> None:
        import torch

        slot.has_used_device = True
        thread_count = max(1, torch.get_num_threads() // len(self.slots))
        slot.worker.submit(worker_process.call_with_threads, thread_count, function, *arguments)
