"""From a plan to finished jobs: choose the executor, estimate the cost, ask for confirmation, and run."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from reproduce.jobs import dry_run, estimate, leases, scheduler
from reproduce.jobs.measurements import Measurements, open_child_measurements
from reproduce.jobs.outcome import Outcome
from reproduce.jobs.plan import Job, Plan
from reproduce.settings.schema import Settings
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError, format_count
from robustcore.models.validation import validate_network
from robustcore.runtime import terminal
from robustcore.runtime.sources import import_from_snapshot
from robustcore.runtime.terminal import confirm, log_message

if TYPE_CHECKING:
    from reproduce.jobs.executors.in_process import InProcessExecutor
    from reproduce.jobs.executors.workers import WorkerPoolExecutor

_CONFIRM_ABOVE_SECONDS, _UNATTENDED_MAX_SECONDS = 3600, 86_400
_CONFIRM_ABOVE_STEPS = 5000  # Applies to a plan without a time estimate.
_NEGLIGIBLE_PIXEL_COUNT = 3e6  # Training on fewer pixels than this takes about as long as counting its work.
_MIN_SHOWN_SECONDS = 60  # An estimate that omits such training is shown only above this time.


@dataclass(frozen=True)
class ExecutorOptions:
    """The options that select where jobs run. They are in no key."""

    device: str = "auto"
    jobs: int | None = None
    slurm: bool = False
    yes: bool = False
    unattended: bool = False  # Never prompt. Without `yes`, only a run of more than a day is refused.


def show_plan(plan: Plan) -> None:
    pending = plan.list_pending_jobs()
    training_count = sum(job.spec.trains for job in pending)
    log_message(
        f"Plan: {format_count(len(plan.jobs), 'job')}, {len(plan.jobs) - len(pending)} finished. "
        f"To run: {training_count} to train, {len(pending) - training_count} to evaluate."
    )
    if outdated := [job for job in pending if job.outdated]:
        log_message(
            f"Outdated: {format_count(len(outdated), 'stored result')}, starting with {outdated[0].name}: "
            f"{outdated[0].outdated}. --reuse-outdated keeps them."
        )
    for job in pending:
        if job.spec.trains and (plan.store.get_directory(job.key) / "record.json").exists():
            log_message(f"{plan.store.get_directory(job.key)} is damaged, so {job.name} is trained again.", "yellow")


def describe_plan(
    plan: Plan, data_paths: DataPaths, options: ExecutorOptions | None = None, rows: dict[str, list[Job]] | None = None
) -> dict[str, Any]:
    """Show the plan and the cost of each row. `rows` holds each row's jobs; their ancestors are added."""
    for network in dict.fromkeys(job.spec.network for job in plan.list_pending_jobs() if job.creates_network):
        validate_network(network)
    show_plan(plan)
    with import_from_snapshot():
        document = _estimate_rows(plan, data_paths, options or ExecutorOptions(), rows)
    return {"steps": plan.summarize_jobs(), "estimated_seconds": _get_total_seconds(document), "estimate": document}


def _estimate_rows(
    plan: Plan, data_paths: DataPaths, options: ExecutorOptions, rows: dict[str, list[Job]] | None = None
) -> dict[str, Any]:
    device_name = None if options.slurm and options.device != "cpu" else options.device
    # The planning process does not import torch. The API cannot spawn a child: its caller may lack a main guard.
    in_process = options.unattended or "torch" in sys.modules
    with nullcontext(Measurements()) if in_process else open_child_measurements() as measurements:
        document = dry_run.estimate_rows(plan, data_paths, device_name, options.jobs or 1, rows, measurements)
    if document["total"]["jobs"]:
        dry_run.show_estimate(document)
    return document


def _get_total_seconds(document: dict[str, Any]) -> int | None:
    return next(iter(document["total"]["seconds"].values()))


def verify_data(plan: Plan, data_paths: DataPaths) -> None:
    """Raise UserError if `--data` holds another copy of the raw data than stored results may have used."""
    if data_paths.raw_directory:
        from robustcore.data.prepare import verify_prepared

        splits = {split for job in plan.jobs.values() for split in job.spec.data.values()}
        verify_prepared([(split.domain, split.size) for split in splits], data_paths)


def execute_plan(
    plan: Plan,
    data_paths: DataPaths,
    options: ExecutorOptions,
    get_settings: Callable[[Job], Settings],
    cheaper_options: str,
    on_start: Callable[[], None],
    on_job_finished: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run the pending jobs. A long run shows `cheaper_options` and asks; `on_start` is called after that."""
    outcome = Outcome()
    leases.lease_jobs(plan)
    show_plan(plan)
    verify_data(plan, data_paths)
    if not (pending := plan.list_pending_jobs()):
        return outcome
    try:
        with import_from_snapshot(), terminal.log_progress(), ExitStack() as stack:
            executor, seconds = _open_executor(stack, plan, data_paths, options, get_settings)
            _require_consent(pending, seconds, options, cheaper_options)
            on_start()
            from reproduce.jobs.runner import fetch_inputs

            fetch_inputs(pending, data_paths)
            with terminal.show_progress() as bar:
                scheduler.run_jobs(plan, executor, bar, outcome, on_job_finished)
    except KeyboardInterrupt:
        outcome.interrupted = True
        log_message("Interrupted. The same command resumes from the last checkpoint.", "yellow")
    return outcome


def _require_consent(pending: list[Job], seconds: float | None, options: ExecutorOptions, cheaper_options: str) -> None:
    step_count = estimate.count_steps(pending)
    max_seconds = _UNATTENDED_MAX_SECONDS if options.unattended else _CONFIRM_ABOVE_SECONDS
    if options.yes or (step_count <= _CONFIRM_ABOVE_STEPS if seconds is None else seconds <= max_seconds):
        return
    size = f"{step_count:,} steps of unknown cost" if seconds is None else f"about {estimate.format_duration(seconds)}"
    message = (
        f"This takes {size}. To start it, pass --yes (yes=True in Python; for DVC, add --yes to pipeline.options "
        f"in params.yaml). Or choose less: {cheaper_options}."
    )
    if options.unattended:
        raise UserError(message)
    confirm("Start?", message)


def _open_executor(
    stack: ExitStack,
    plan: Plan,
    data_paths: DataPaths,
    options: ExecutorOptions,
    get_settings: Callable[[Job], Settings],
) -> tuple[scheduler.Executor, float | None]:
    """Return the executor and the estimated seconds.

    The imports are local because a finished table needs no torch, and workers should start before it is loaded.
    """
    from reproduce.jobs.executors.workers import WorkerPoolExecutor

    pending = plan.list_pending_jobs()
    pool, worker_count = None, min(options.jobs or 1, len(pending))
    if (options.jobs or 1) > 1 and not options.slurm:
        pool = stack.enter_context(closing(WorkerPoolExecutor(data_paths, options.device, worker_count)))

    from reproduce.jobs.executors.in_process import InProcessExecutor
    from reproduce.jobs.executors.slurm import SlurmExecutor
    from robustcore.runtime import distributed

    world_size = distributed.get_launched_world_size()
    if world_size > 1 and (options.jobs or options.slurm):
        raise UserError("--jobs and --slurm start their own processes. Use them without torchrun or accelerate.")
    if world_size > 1 and ":" in options.device:
        raise UserError("Each launched process takes its own GPU. Give --device cuda, and set CUDA_VISIBLE_DEVICES.")
    if options.slurm:
        cluster = SlurmExecutor(data_paths, options.device, options.jobs, lambda job: get_settings(job).slurm)
        log_message(f"Device: Slurm, {cluster.capacity} jobs at a time.")
        seconds = None if options.yes else _get_total_seconds(_estimate_rows(plan, data_paths, options))
        return stack.enter_context(closing(cluster)), seconds
    if (options.jobs or 1) < (device_count := options.device.count(",") + 1):
        raise UserError(f"--device names {device_count} devices. Add --jobs {device_count} to run a job on each.")
    executor = pool or InProcessExecutor(data_paths, options.device)
    settings = get_settings(pending[0])
    return executor, _estimate_run(executor, pending, data_paths, options, settings, worker_count, world_size)


def _estimate_run(
    executor: "InProcessExecutor | WorkerPoolExecutor",
    pending: list[Job],
    data_paths: DataPaths,
    options: ExecutorOptions,
    settings: Settings,
    worker_count: int,
    world_size: int,
) -> float | None:
    """Show the devices, and return the estimated seconds on them."""
    from robustcore.runtime import devices

    names, measurements = executor.open_devices()[:worker_count], Measurements(executor.call)
    device = measurements.describe_device(names[0], refresh=True, process_count=max(worker_count, world_size))
    assert device  # `open_devices` refuses a missing GPU.
    precision = device.auto_precision if settings.compute.precision == "auto" else settings.compute.precision
    parallelism = f"; {worker_count} jobs" * (worker_count > 1) + f"; {world_size} processes" * (world_size > 1)
    log_message(f"Device: {', '.join(names)} ({device.name}){parallelism}; training in {precision}, verdicts in fp32.")
    if options.yes and device.kind == "cuda":  # A confirmed run spends no GPU time on an estimate.
        return None
    count_training = _count_trained_pixels(pending) > _NEGLIGIBLE_PIXEL_COUNT
    costs = measurements.count_costs(pending, count_training)
    # Jobs that share a GPU share its throughput.
    concurrency = len(names) if device.kind == "cuda" else min(worker_count, devices.get_core_count())
    get_throughput = partial(measurements.get_throughput, device=device, device_name=names[0])
    seconds = (estimate.estimate_seconds(costs, device, get_throughput, concurrency) or 0) / world_size
    if len(costs) < len(pending) and seconds <= _UNATTENDED_MAX_SECONDS:
        return None
    disk = estimate.format_bytes(estimate.estimate_disk_bytes(costs, data_paths))
    if count_training or seconds > _MIN_SHOWN_SECONDS:
        log_message(f"Estimate: about {estimate.format_duration(seconds)} and {disk} of disk.")
    return seconds


def _count_trained_pixels(jobs: list[Job]) -> int:
    pixel_count = 0
    for spec in (job.spec for job in jobs if job.spec.trains):
        schedule = estimate.get_schedule(spec)
        image_count = schedule.steps * schedule.batch_size if schedule else sum(s.count for s in spec.data.values())
        pixel_count += image_count * spec.network.size**2
    return pixel_count
