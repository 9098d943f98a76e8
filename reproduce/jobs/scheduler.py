"""Starting each job once its parents are finished and the executor has capacity."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Protocol

from rich.progress import Progress

from reproduce.jobs.estimate import format_duration
from reproduce.jobs.outcome import Failure, JobResult, Outcome
from reproduce.jobs.plan import Job, Plan
from robustcore.errors import format_count
from robustcore.runtime.terminal import PROGRESS_PREFIX, log_message, log_progress

_LOG_TAIL_BYTES = 2048


class Executor(Protocol):
    """Runs jobs in this process, in workers, or on a cluster."""

    def try_start(self, job: Job) -> bool:
        """Start the job, or return False if it has to wait for a running job."""

    def wait(self) -> list[tuple[Job, JobResult | None]]:
        """Block until some started jobs have ended. A result of None requests that the job be started again."""

    def close(self) -> None:
        """Stop all running jobs."""


def run_jobs(plan: Plan, executor: Executor, bar: Progress, outcome: Outcome, on_finished: Callable[[], None]) -> None:
    """Run the pending jobs. A failure stops only the jobs that depend on it.

    Evaluations start first, then training jobs by seed and in plan order. An interrupted run thus has complete cells.
    """
    pending = plan.list_pending_jobs()
    seeds = list(dict.fromkeys(job.spec.seed for job in plan.jobs.values()))
    priorities = {job: (job.spec.trains, seeds.index(job.spec.seed), index) for index, job in enumerate(pending)}
    sorter = TopologicalSorter({job: priorities.keys() & job.parents.values() for job in pending})
    sorter.prepare()
    ready: list[Job] = []
    running: list[Job] = []
    ended_count = 0
    progress_task = bar.add_task("Jobs", total=len(pending))
    (plan.store.workdir / "logs").mkdir(parents=True, exist_ok=True)
    with log_progress(lambda: [_describe_progress(plan, job) for job in list(running)]):
        while True:
            ready = sorted([*ready, *sorter.get_ready()], key=priorities.__getitem__)
            while ready and executor.try_start(ready[0]):
                running.append(ready.pop(0))
            if not running:
                break
            for job, result in executor.wait():
                running.remove(job)
                if result is None:
                    ready.append(job)
                    continue
                ended_count += 1
                bar.advance(progress_task)
                prefix = f"[{ended_count}/{len(pending)}] {job.name}"
                if isinstance(result, Failure):
                    message = f"{job.name} failed: {result.message}\n  Its log: {plan.store.get_log_path(job.key)}"
                    outcome.failures.append(Failure(message, result.is_user_error))
                    log_message(f"{prefix} failed: {result.message}", "red")
                else:
                    sorter.done(job)
                    plan.mark_reused(job)
                    outcome.trained += result and job.spec.trains
                    log_message(f"{prefix}: {_format_result(plan, job)}")
                    on_finished()
    if skipped_count := len(pending) - ended_count:
        log_message(f"{format_count(skipped_count, 'job')} did not run because a parent job failed.", "red")


def _describe_progress(plan: Plan, job: Job) -> str:
    """Return the job's name, with the last progress line that a worker or a Slurm job has written to its log."""
    lines = []
    with suppress(OSError), plan.store.get_log_path(job.key).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        lines = re.findall(f"^{PROGRESS_PREFIX}.*?: (.*)", log.read().decode(errors="replace"), re.MULTILINE)
    return f"running {job.name}" + (f" ({lines[-1].removeprefix(job.name).strip()})" if lines else "")


def _format_result(plan: Plan, job: Job) -> str:
    scores = plan.get_result(job).get("scores", {})
    seconds = plan.store.read_record(job.key)["seconds"]
    return format_duration(seconds) + "".join(f", {name} {score['accuracy']:.1f}" for name, score in scores.items())
