"""The costs that `--dry-run` gives for each row, as JSON and as text."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from reproduce.jobs import estimate
from reproduce.jobs.estimate import ASSUMED_GPUS, GRAPH_CALL_SECONDS, Device, Throughput, format_duration
from reproduce.jobs.measurements import Measurements
from reproduce.jobs.plan import Job, Plan
from robustcore.data.paths import DataPaths
from robustcore.runtime.terminal import log_message

_COLUMNS = {"jobs": "Jobs", "optimizer_steps": "Steps", "flops": "FLOPs", "peak_memory_bytes": "Memory"}
_COLUMNS |= {"disk_bytes": "Disk"}


def estimate_rows(
    plan: Plan,
    data_paths: DataPaths,
    device_name: str | None,
    job_count: int,
    rows: dict[str, list[Job]] | None,
    measurements: Measurements,
) -> dict[str, Any]:
    """Return the costs of the pending jobs. The first device is that of `device_name`; None stands for any GPU."""
    pending = plan.list_pending_jobs()
    costs = measurements.count_costs(pending)
    local = measurements.describe_device(device_name) if device_name and pending else None
    sources: dict[Device, tuple[Callable[[Job], Throughput | None], str]] = {}
    for device in [*filter(None, [local]), *measurements.list_gpus()]:
        name = str(device_name).partition(",")[0] if device is local else None
        get_throughput = partial(measurements.get_throughput, device=device, device_name=name)
        if all(map(get_throughput, costs)) and all(device.name != other.name for other in sources):
            sources[device] = get_throughput, "measured on this machine" if name else "measured earlier"
    for device, rates in ASSUMED_GPUS.items():
        basis = f"assumed {rates['bf16']} TFLOP/s in bf16 and {rates['fp32']} in fp32, on one GPU"
        sources.setdefault(device, (partial(_assume_throughput, device), basis))
    first_device = next(iter(sources))

    def describe_jobs(jobs: list[Job]) -> dict[str, Any]:
        selected = {job: costs[job] for job in jobs if job in costs}
        counted = {
            "flops": round(sum(cost.count_work(first_device)[0] for cost in selected.values())),
            "peak_memory_bytes": round(
                max((c.estimate_memory_bytes(first_device) for c in selected.values()), default=0)
            ),
            "disk_bytes": estimate.estimate_disk_bytes(selected, data_paths),
        }
        seconds = {
            device.name: round(
                estimate.estimate_seconds(selected, device, get, min(job_count, device.device_count)) or 0
            )
            for device, (get, _) in sources.items()
        }
        if len(selected) < len(jobs):
            counted, seconds = dict.fromkeys(counted), dict.fromkeys(seconds)  # type: ignore[assignment]
        return {"jobs": len(jobs), "optimizer_steps": estimate.count_steps(jobs), **counted, "seconds": seconds}

    lineages = {row: set(_iterate_lineages(jobs)) for row, jobs in (rows or _group_by_name(plan)).items()}
    return {
        "devices": [{"name": device.name, "basis": basis} for device, (_, basis) in sources.items()],
        "rows": [{"row": row, **describe_jobs([j for j in pending if j in jobs])} for row, jobs in lineages.items()],
        "total": describe_jobs(pending),
    }


def show_estimate(document: dict[str, Any]) -> None:
    devices, total = document["devices"], document["total"]
    headers = [f"Time {index + 1}" for index in range(len(devices))]
    lines = [["Row", *_COLUMNS.values(), *headers]]
    for row in [*document["rows"], {"row": "Total", **total}]:
        times = ["?" if seconds is None else format_duration(seconds) for seconds in row["seconds"].values()]
        lines.append([row["row"], *(_format_value(name, row[name]) for name in _COLUMNS), *times])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *values in lines:
        log_message("  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]))
    log_message("A row includes the unfinished jobs that it builds on. The total counts a shared job once.")
    for header, device, time in zip(headers, devices, times, strict=True):
        log_message(f"{header}: about {time} on {device['name']} ({device['basis']}).")


def _format_value(name: str, value: int | None) -> str:
    if value is None:
        return "?"
    return f"{value:.1e}" if name == "flops" else estimate.format_bytes(value) if "bytes" in name else f"{value:,}"


def _assume_throughput(device: Device, job: Job) -> Throughput:
    return Throughput(1e12 * ASSUMED_GPUS[device][estimate.get_precision(job.spec, device)], GRAPH_CALL_SECONDS)


def _iterate_lineages(jobs: list[Job]) -> Iterator[Job]:
    for job in jobs:
        yield job
        yield from _iterate_lineages(list(job.parents.values()))


def _group_by_name(plan: Plan) -> dict[str, list[Job]]:
    """Group the jobs that have no children by the row in their name, TASK/ROW/SEED."""
    parents, groups = {parent for job in plan.jobs.values() for parent in job.parents.values()}, defaultdict(list)
    for job in plan.jobs.values():
        if job not in parents:
            groups[job.name.split("/")[-2]].append(job)
    return groups
