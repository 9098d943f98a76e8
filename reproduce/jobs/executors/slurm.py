"""The executor of `--slurm`: one Slurm job for each job of the plan, submitted through submitit."""

import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reproduce.jobs import runner
from reproduce.jobs.outcome import Failure, JobResult
from reproduce.jobs.plan import Job
from reproduce.jobs.store import Store
from reproduce.settings.schema import Slurm
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError
from robustcore.runtime.terminal import log_message

_DEFAULT_CAPACITY = 32
_MAX_TIMEOUTS = 50  # Per job. A job is requeued after each timeout and each pre-emption.
_QUEUE_POLL_SECONDS = 20
_FILE_POLL_SECONDS = 1
_RESULT_TIMEOUT_SECONDS = 60  # Time for a job's files to appear on a network file system.


class _RequeueableCall:
    def __call__(self, job: Job, data_paths: DataPaths, device: str) -> JobResult:
        result = runner.run_job(job, data_paths, device)
        if isinstance(result, Failure):
            log_message(result.message)
        return result

    def checkpoint(self, *arguments: object) -> Any:
        """Return the call that submitit requeues. Training and evaluation resume from their own checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


class SlurmExecutor:
    def __init__(
        self, data_paths: DataPaths, device: str, capacity: int | None, get_settings: Callable[[Job], Slurm]
    ) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise UserError("Slurm chooses each job's GPU. With --slurm, give --device auto, cpu or cuda.")
        try:
            import submitit
        except ImportError as error:
            raise UserError("--slurm needs submitit. In the checkout, run: pip install -e '.[slurm]'") from error
        if not shutil.which("sbatch"):
            raise UserError("--slurm found no sbatch. Run it on a node that can submit jobs, or use --jobs N here.")
        self.submitit, self.device, self.get_settings = submitit, device, get_settings
        self.capacity = capacity or _DEFAULT_CAPACITY
        self.data_paths = DataPaths(data_paths.workdir.resolve())
        self.store, self.log_directory = Store(self.data_paths.workdir), self.data_paths.workdir / "logs" / "slurm"
        self.prefix = f"robust-uda-{hashlib.sha256(os.fsencode(self.data_paths.workdir)).hexdigest()[:6]}-"
        self.running: dict[Job, Any] = {}
        self.missing_since: dict[Job, float] = {}
        self.queued: dict[str, str] = {}
        if not self._poll_queue():
            raise UserError("Slurm's controller does not answer. See what `squeue` says.")

    def try_start(self, job: Job) -> bool:
        """Submit the job, or adopt the submission that a killed command left in the queue."""
        if len(self.running) >= self.capacity:
            return False
        name = self.prefix + job.key
        if name in self.queued:
            submission: Any = self.submitit.SlurmJob(self.log_directory, self.queued[name])
        else:
            submission = self._submit(job, name)
            self.queued[name] = submission.job_id
            log = self.store.get_log_path(job.key)
            log.unlink(missing_ok=True)
            log.symlink_to(Path(submission.paths.stdout).relative_to(log.parent))
        self.running[job] = submission
        log_message(f"Slurm job {submission.job_id}: {job.name}")
        return True

    def wait(self) -> list[tuple[Job, JobResult | None]]:
        while not (ended := [(job, result) for job in self.running if (result := self._poll_result(job)) is not None]):
            time.sleep(_FILE_POLL_SECONDS)
            if time.monotonic() > self.last_poll_time + _QUEUE_POLL_SECONDS:
                self._poll_queue()
        for job, _ in ended:
            del self.running[job]
        return [*ended]

    def close(self) -> None:
        if self.running:
            subprocess.run(["scancel", *(submission.job_id for submission in self.running.values())], check=False)

    def _submit(self, job: Job, name: str) -> Any:
        settings = self.get_settings(job)
        options = [option.removeprefix("--").partition("=") for option in settings.options]
        executor = self.submitit.SlurmExecutor(self.log_directory, max_num_timeout=_MAX_TIMEOUTS)
        executor.update_parameters(
            job_name=name,
            partition=settings.partition,
            account=settings.account,
            time=settings.time,
            gres="gpu:1" if settings.gpus and self.device != "cpu" else None,
            cpus_per_task=settings.cpus,
            mem=f"{settings.memory_gb}G" if settings.memory_gb else None,
            stderr_to_stdout=True,
            # The weights were fetched before, and a node may have no network.
            setup=["export HF_HUB_OFFLINE=1", f"export OMP_NUM_THREADS={settings.cpus}"],
            additional_parameters={"requeue": True} | {key: value or True for key, _, value in options},
        )
        site_defaults = {key: value for key, value in os.environ.items() if key.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            # Inside a Slurm job, the new job would inherit variables that describe this one's resources.
            with self.submitit.helpers.clean_env():
                os.environ.update(site_defaults)
                return executor.submit(_RequeueableCall(), job, self.data_paths, self.device)
        except self.submitit.core.utils.FailedJobError as error:
            raise UserError(f"Slurm refused the job. Check the `slurm` settings. {str(error).strip()}") from error

    def _poll_result(self, job: Job) -> JobResult | None:
        """Use squeue and the result file. submitit would use sacct, which needs an accounting database."""
        submission = self.running[job]
        if submission.paths.result_pickle.exists():
            kind, value = self.submitit.core.utils.pickle_load(submission.paths.result_pickle)
            if kind != "success":
                return Failure(value.strip().splitlines()[-1])
            if isinstance(value, Failure) or self.store.is_finished(job.key):
                return value
        if submission.job_id in self.queued.values():
            return None
        if self.store.is_finished(job.key):
            return True
        if time.monotonic() - self.missing_since.setdefault(job, time.monotonic()) < _RESULT_TIMEOUT_SECONDS:
            return None
        return Failure(f"Slurm job {submission.job_id} ended without a result: it was cancelled, or ran out of memory.")

    def _poll_queue(self) -> bool:
        command = ["squeue", "--me", "--all", "--noheader", "--format=%j %i"]
        response = subprocess.run(command, capture_output=True, text=True, check=False)
        self.last_poll_time = time.monotonic()
        if response.returncode == 0:  # After a failed poll, the previous state is kept.
            self.queued = dict(
                line.rsplit(" ", 1) for line in response.stdout.splitlines() if line.startswith(self.prefix)
            )
        return response.returncode == 0
