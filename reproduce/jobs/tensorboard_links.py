"""A directory for TensorBoard, with links under readable names to the runs of one table, figure or adaptation."""

import os
import re
import shlex
from pathlib import Path

from reproduce.jobs.plan import Job, Plan
from robustcore.runtime.terminal import log_message

_MAX_SUFFIX_LENGTH = 100


def link_runs(plan: Plan, name: str) -> None:
    """Add the plan's runs to `tensorboard/NAME`. Links to the runs of earlier commands stay."""
    store = plan.store
    directory = store.workdir / "tensorboard" / name
    with store.make_lock("tensorboard"):
        links = [path for path in directory.rglob("*") if path.is_symlink()]
        linked_runs = {link.resolve() for link in links if link.exists()}
        for link in links:
            if not link.exists():  # Its job was pruned or has not started.
                link.unlink()
        for job in plan.jobs.values():
            events = (store.get_directory(job.key) / "tensorboard").resolve()
            if events in linked_runs or (plan.is_finished(job) and not events.exists()):
                continue
            link = directory / job.name
            if os.path.lexists(link):
                link = link.with_name(link.name + _describe_variant(plan, job, link))
            if os.path.lexists(link):
                link = link.with_name(f"{link.name}-{job.key[:6]}{job.key[-9:]}")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(events, link.parent.resolve()))
    log_message(f"Curves: tensorboard --logdir {shlex.quote(str(directory))}")


def _describe_variant(plan: Plan, job: Job, other_link: Path) -> str:
    """Return `,KEY=VALUE` for each setting in which the job differs from the run at `other_link`."""
    other = (plan.store.get_description(other_link.resolve().parent.name) or {}).get("parameters", {})
    suffix = "".join(f",{key}={value}" for key, value in job.get_parameters().items() if other.get(key, value) != value)
    return re.sub(r"[^\w.,=+-]", "_", suffix) if len(suffix) <= _MAX_SUFFIX_LENGTH else ""
