"""Importing the finished jobs of another work directory, which is only read."""

from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from reproduce.jobs.plan import hash_json
from reproduce.jobs.store import EXPORTS, OUTPUTS, Store, copy_job
from robustcore.data import cache
from robustcore.errors import UserError
from robustcore.runtime.files import hash_file, write_json
from robustcore.runtime.terminal import log_message, show_progress

# What happened to a job, and the reason that is shown if it was skipped.
STATUSES = {
    "imported": None,
    "present": None,
    "unfinished": None,
    "conflicting": "this store has another result for it or for its parent, and keeps that",
    "running": "a command is running it here",
    "damaged": "its files do not match its record",
}


def import_workdir(source_workdir: Path, workdir: Path) -> dict[str, Any]:
    """Return the keys of the source's jobs by status, and under `outdated` those that other code produced."""
    roots = [root for root in [source_workdir / "store", *source_workdir.glob(f"{EXPORTS}/*")] if root.is_dir()]
    if not roots:
        raise UserError(f"{source_workdir} is not a work directory: it has neither store/ nor {EXPORTS}/.")
    if workdir.exists() and workdir.samefile(source_workdir):
        raise UserError(f"{source_workdir} is also the destination. Name the destination with --workdir.")
    _check_same_data(source_workdir, workdir)
    store, sources = Store(workdir), dict[str, Store]()
    for source in (Store(source_workdir, root) for root in roots):
        sources |= {
            key: source for key in source.list_keys() if key not in sources or not sources[key].is_finished(key)
        }
    descriptions = {key: source.get_description(key) or {} for key, source in sources.items()}
    graph = {key: description.get("parents", {}).values() for key, description in descriptions.items()}
    # No table here may use these jobs yet, and `prune --unused` must keep them all the same.
    if finished_keys := [key for key, source in sources.items() if source.is_finished(key)]:
        document = {"source": str(source_workdir.resolve()), "provenance": {"keys": finished_keys}}
        write_json(workdir / OUTPUTS / f"import-{hash_json(finished_keys)[:16]}.json", document)

    statuses: dict[str, str] = {}
    with show_progress() as progress:
        task = progress.add_task("Importing", total=len(sources))
        for key in filter(sources.__contains__, TopologicalSorter(graph).static_order()):
            statuses[key] = _import_job(key, sources[key], store, statuses)
            if reason := STATUSES[statuses[key]]:
                log_message(f"Skipped {key} ({descriptions[key].get('name', 'unnamed')}): {reason}.", "yellow")
            progress.advance(task)
    result = {status: [key for key in statuses if statuses[key] == status] for status in STATUSES}
    return result | {"outdated": [key for key in result["imported"] if store.list_changed_modules(key)]}


def _import_job(key: str, source: Store, store: Store, statuses: dict[str, str]) -> str:
    if not (source.get_directory(key) / "record.json").exists():
        return "unfinished"
    if not source.verify(key):
        return "damaged"
    record = source.read_record(key)
    parents = record["parents"].values()
    if any(statuses.get(parent) == "conflicting" for parent in parents):
        return "conflicting"
    try:
        with store.make_lock(key).acquire(blocking=False):
            if store.is_finished(key):
                return "present" if _have_equal_dependencies(key, source, store) else "conflicting"
            if record["kind"] == "evaluate":  # Its scores hold only for the very model that it evaluated.
                if not all(map(store.is_finished, parents)):
                    return "running" if "running" in map(statuses.get, parents) else "damaged"
                if any(hash_file(store.get_model_path(k)) != hash_file(source.get_model_path(k)) for k in parents):
                    return "conflicting"
            copy_job(source.get_directory(key), store.get_directory(key), use_hard_links=False)
    except Timeout:
        return "running"
    return "imported"


def _have_equal_dependencies(key: str, source: Store, store: Store) -> bool:
    """Equal keys can hide unequal dependencies, which are known only after a job has run."""
    imported, local = source.get_dependencies(key), store.get_dependencies(key)
    return all(local.get(name, digest) == digest for name, digest in imported.items())


def _check_same_data(source_workdir: Path, workdir: Path) -> None:
    """A key names a data set but not its content, so both work directories must hold the same images."""
    for imported in (manifest.parent for manifest in source_workdir.glob("data/*/*/manifest.json")):
        local = workdir / imported.relative_to(source_workdir)
        if cache.is_current(local) and cache.is_current(imported) and (imported / "index.npz").exists():
            with np.load(imported / "index.npz") as index:
                prepared = cache.read_domain(local)
                if not all(np.array_equal(index[name], getattr(prepared, name)) for name in ("digests", "labels")):
                    raise UserError(f"{imported} holds other images or labels than {local}, so nothing was imported.")
