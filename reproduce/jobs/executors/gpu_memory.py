"""Deciding how many jobs share a GPU, from its free memory."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from reproduce.jobs.estimate import get_schedule
from reproduce.jobs.plan import Job

_CONTEXT_BYTES = 0.8e9  # The CUDA context and library handles of one process.
_BASE_BYTES = 0.5e9
# Until a similar job has finished, assume ResNet-50's activations in fp32, for three batches per step.
_BYTES_PER_PIXEL = 2000
_BATCHES_PER_STEP = 3
_MAX_EVALUATION_BATCH_SIZE, _MAX_EVALUATION_PIXELS = 1024, 64 * 224**2
_PEAK_MARGIN = 1.2


@dataclass
class GpuMemoryBudget:
    free_bytes: dict[str, int] = field(default_factory=dict)  # By device, before the first job. A CPU has no entry.
    required_bytes: dict[Hashable, float] = field(default_factory=dict)  # Observed, by group of similar jobs.

    def has_capacity(self, device: str, jobs: list[Job], process_count: int) -> bool:
        """Return whether `jobs` fit on the device together. A single job is always admitted."""
        if device not in self.free_bytes or len(jobs) == 1:
            return True
        return sum(map(self._estimate_bytes, jobs)) + process_count * _CONTEXT_BYTES <= self.free_bytes[device]

    def record_peak(self, job: Job, peak_bytes: float) -> None:
        group = _get_group(job)
        self.required_bytes[group] = max(self.required_bytes.get(group, 0), _PEAK_MARGIN * peak_bytes)

    def record_out_of_memory(self, job: Job) -> None:
        """Double the estimate. After repeated failures the job has the device to itself."""
        self.required_bytes[_get_group(job)] = 2 * max(_BASE_BYTES, self._estimate_bytes(job))

    def _estimate_bytes(self, job: Job) -> float:
        image_pixels = job.spec.network.size**2
        if schedule := get_schedule(job.spec):
            pixel_count = _BATCHES_PER_STEP * schedule.batch_size * image_pixels
        else:
            pixel_count = min(_MAX_EVALUATION_BATCH_SIZE * image_pixels, _MAX_EVALUATION_PIXELS)
        return self.required_bytes.get(_get_group(job), _BASE_BYTES + _BYTES_PER_PIXEL * pixel_count)


def _get_group(job: Job) -> Hashable:
    """Jobs that differ only in their seed need the same memory."""
    return job.spec.stage, job.spec.network, repr(job.description["settings"]), repr(job.description["data"])
