"""`reproduce prune`: the only command that deletes results."""

import json
from pathlib import Path

from filelock import Timeout

from reproduce.inventory import plan_everything
from reproduce.jobs.leases import lock_leases
from reproduce.jobs.store import Store, delete_job_directory, format_changed_code
from reproduce.settings.params import Params
from robustcore.data.paths import DataPaths
from robustcore.errors import format_count
from robustcore.runtime.terminal import confirm, log_message


def prune_store(
    unused: bool, dry_run: bool, yes: bool, params: Path | None, data: Path | None, workdir: Path, as_json: bool
) -> None:
    store = Store(workdir)
    reasons = {
        key: format_changed_code(names) for key in store.list_keys() if (names := store.list_changed_modules(key))
    }
    if unused:
        unused_keys = set(store.list_keys()) - store.list_output_keys()
        for item in plan_everything(Params(params), DataPaths(workdir, data), all_rows=True) if unused_keys else ():
            unused_keys -= {job.key for plan in item.plans.values() for job in plan.jobs.values()}
        reasons = dict.fromkeys(sorted(unused_keys), "no table, figure or report uses it") | reasons
    jobs = [
        {
            "key": key,
            "name": (store.get_description(key) or {}).get("name", "never started"),
            "reason": reason,
            "bytes": sum(path.stat().st_size for path in store.get_directory(key).rglob("*") if path.is_file()),
        }
        for key, reason in reasons.items()
    ]
    print_line = log_message if as_json else print
    for job in jobs:
        print_line("{key}  {name}: {reason}".format(**job))
    print_line(f"{format_count(len(jobs), 'job')} to delete, {sum(job['bytes'] for job in jobs) / 1e6:.1f} MB.")
    deleted_keys = []
    if jobs and not dry_run:
        if not yes:
            confirm("Delete them?", "Nothing was deleted. Pass --yes to delete these jobs.")
        with lock_leases(store) as leased_keys:
            deleted_keys = [key for key in reasons if key not in leased_keys and _delete_unless_locked(store, key)]
        kept_count = len(jobs) - len(deleted_keys)
        kept = f" Kept {kept_count} that a running command uses." if kept_count else ""
        log_message(f"Deleted {format_count(len(deleted_keys), 'job')}.{kept}")
    if as_json:
        print(json.dumps({"steps": jobs, "deleted": deleted_keys}))


def _delete_unless_locked(store: Store, key: str) -> bool:
    try:
        with store.make_lock(key).acquire(blocking=False):
            delete_job_directory(store.get_directory(key))
    except Timeout:
        return False
    return True
