"""Leases on the jobs that running commands use, which `prune` must not delete."""

import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from robustcore.runtime.files import write_json

_OWN_PREFIX = f"lease-{uuid4().hex[:8]}"


def lease_jobs(plan: Plan) -> None:
    """Lease the plan's jobs until `plan` is garbage-collected or the process ends."""
    path = plan.store.workdir.resolve() / "locks" / f"{_OWN_PREFIX}-{uuid4().hex[:8]}.json"
    lock = FileLock(path.with_suffix(".lock"), thread_local=False)
    with plan.store.make_lock("leases"):
        lock.acquire()
        weakref.finalize(plan, _delete_lease, path, lock)
        write_json(path, [job.key for job in plan.jobs.values()])


@contextmanager
def lock_leases(store: Store) -> Iterator[set[str]]:
    """Yield the keys that other processes have leased. No lease is granted within the block."""
    with store.make_lock("leases"):
        keys: set[str] = set()
        for path in (store.workdir / "locks").glob("lease-*.json"):
            if path.name.startswith(_OWN_PREFIX):
                continue
            try:
                (lock := FileLock(path.with_suffix(".lock"))).acquire(blocking=False)
            except Timeout:
                keys.update(json.loads(path.read_text()) if path.exists() else [])
            else:
                _delete_lease(path, lock)  # Its process was killed.
        yield keys


def _delete_lease(path: Path, lock: FileLock) -> None:
    path.unlink(missing_ok=True)
    lock.release()
    path.with_suffix(".lock").unlink(missing_ok=True)
