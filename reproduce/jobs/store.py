"""The run store: one directory per job, named by its key. A job is finished once it has a record and intact files."""

import hashlib
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from robustcore.errors import UserError
from robustcore.runtime import code_hash
from robustcore.runtime.files import PARTIAL_SUFFIX, atomic_write, hash_file, write_json

FORMAT_VERSION = 2
EXPORTS, OUTPUTS = "steps", "outputs"
Record = dict[str, Any]
_KEY_PATTERN = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")
_MAX_LISTED_CHANGES = 3


class Store:
    def __init__(self, workdir: Path, root: Path | None = None) -> None:
        self.workdir, self.root = workdir, root or workdir / "store"
        self._json_cache: dict[tuple[Path, int, int], Record] = {}

    def get_directory(self, key: str) -> Path:
        return self.root / key

    def get_model_path(self, key: str) -> Path:
        return self.get_directory(key) / "model.safetensors"

    def make_lock(self, key: str) -> FileLock:
        return FileLock(self.workdir / "locks" / f"{key}.lock")

    def get_log_path(self, key: str) -> Path:
        return self.workdir / "logs" / f"{key}.log"

    def list_keys(self) -> list[str]:
        return sorted(path.name for path in _select_job_directories(self.root.glob("*")))

    def list_versions(self, identity: str) -> list[str]:
        """Return the keys with this identity. Jobs that DVC has pulled are linked into the store."""
        directories = self._directories_by_identity.get(identity, [])
        for directory in directories:
            self._import_job(directory)
        return sorted({directory.name for directory in directories})

    @cached_property
    def _directories_by_identity(self) -> dict[str, list[Path]]:
        groups = defaultdict(list)
        for directory in _select_job_directories([*self.root.glob("*"), *self.workdir.glob(f"{EXPORTS}/*/*")]):
            groups[directory.name.partition("-")[0]].append(directory)
        return groups

    def export(self, keys: list[str], name: str) -> None:
        """Make `steps/NAME` hold exactly these finished jobs, as hard links, for DVC to track."""
        directory = self.workdir / EXPORTS / name
        for key in keys:
            copy_job(self.get_directory(key), directory / key)
        for stale in _select_job_directories(path for path in directory.glob("*") if path.name not in keys):
            self._import_job(stale)  # Only `prune` deletes results.
            delete_job_directory(stale)

    def register_output(self, path: Path) -> None:
        """Link a JSON document with `provenance.keys`. `prune --unused` keeps those jobs while the document exists."""
        link = self.workdir / OUTPUTS / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]}.json"
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(path.resolve())

    def _import_job(self, directory: Path) -> None:
        destination = self.get_directory(directory.name)
        if (directory / "record.json").exists() and not (destination / "record.json").exists():
            with self.make_lock(directory.name):
                if not (destination / "record.json").exists():
                    copy_job(directory, destination)

    def is_finished(self, key: str) -> bool:
        """Return False for a job with a damaged record or model, and for an evaluation of such a model."""
        if (record := self._read_json(key, "record.json")) is None:
            return False
        if record["kind"] != "evaluate":
            return _is_model_intact(self.get_model_path(key), record.get("model"))
        parents = record["parents"]
        if not all(map(self.is_finished, parents.values())):
            return False
        # A model that was trained again on other hardware is not the model that was evaluated.
        return "parent_models" not in record or record["parent_models"] == self._get_model_digests(parents)

    def verify(self, key: str) -> bool:
        """Like `is_finished`, but hash the model whatever its modification time, and read the history too."""
        has_history = (self.get_directory(key) / "history.json").exists()
        if not self.is_finished(key) or (has_history and self._read_json(key, "history.json") is None):
            return False
        model = self.read_record(key).get("model")
        return not model or hash_file(self.get_model_path(key)) == model["sha256"]

    def list_output_keys(self) -> set[str]:
        """Return the jobs of every existing table, figure, report, import and DVC export."""
        keys = {path.name for path in self.workdir.glob(f"{EXPORTS}/*/*")}
        for path in (path for name in ("tables", "figures", OUTPUTS) for path in (self.workdir / name).rglob("*.json")):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                keys.update(json.loads(path.read_bytes())["provenance"]["keys"])
        return keys

    def read_record(self, key: str) -> Record:
        return self._require_json(key, "record.json")

    def read_history(self, key: str) -> list[dict[str, float]]:
        return list(self._require_json(key, "history.json")["rows"])

    def get_description(self, key: str) -> Record | None:
        """Return the description of a started job, or the record of a finished one."""
        return self._read_json(key, "record.json") or self._read_json(key, "step.json")

    def get_dependencies(self, key: str) -> dict[str, str | None]:
        return dict((self.get_description(key) or {}).get("dependencies", {}))

    def begin(self, key: str, description: Record) -> None:
        self._write_json(key, "step.json", description)

    def record_training_error(self, key: str, message: str) -> None:
        """Note that the job cannot produce a model. A search skips it; any other command runs it again."""
        self._write_json(key, "error.json", {"message": message})

    def has_training_error(self, key: str) -> bool:
        return self._read_json(key, "error.json") is not None and not self.is_finished(key)

    def finish(self, key: str, record: Record, history: list[dict[str, float]] | None) -> None:
        """Write the record, which marks the job finished, and delete the files that resuming needs."""
        record = record | {"parent_models": self._get_model_digests(record["parents"])}
        if record["kind"] != "evaluate":
            status = (path := self.get_model_path(key)).stat()
            record["model"] = {"sha256": hash_file(path), "bytes": status.st_size, "modified_ns": status.st_mtime_ns}
        if history is not None:
            self._write_json(key, "history.json", {"rows": history})
        self._write_json(key, "record.json", record)
        for path in filter(_is_temporary, list(self.get_directory(key).iterdir())):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def list_changed_modules(self, key: str) -> list[str]:
        """Return the modules of a stored job or its ancestors that have been edited since."""
        if (description := self.get_description(key)) is None:
            return []
        changed = {name for name, digest in description["code"].items() if code_hash.get_module_digest(name) != digest}
        return sorted(changed.union(*map(self.list_changed_modules, description["parents"].values())))

    def _get_model_digests(self, parents: dict[str, str]) -> dict[str, str | None]:
        return {role: self.read_record(key).get("model", {}).get("sha256") for role, key in parents.items()}

    def _write_json(self, key: str, name: str, content: Record) -> None:
        write_json(self.get_directory(key) / name, {"format_version": FORMAT_VERSION, **content})

    def _require_json(self, key: str, name: str) -> Record:
        if (content := self._read_json(key, name)) is None:
            directory = self.get_directory(key)
            raise UserError(f"{directory / name} is missing or damaged. Delete {directory} to run the job again.")
        return content

    def _read_json(self, key: str, name: str) -> Record | None:
        """Return None if the file is missing or damaged."""
        path = self.get_directory(key) / name
        try:
            status = path.stat()
            if (cache_key := (path, status.st_ino, status.st_ctime_ns)) not in self._json_cache:
                self._json_cache[cache_key] = json.loads(path.read_bytes())
            version = self._json_cache[cache_key]["format_version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if version > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer robust-uda. Upgrade to read it.")
        return self._json_cache[cache_key]


def format_changed_code(names: list[str]) -> str:
    omitted = f" and {len(names) - _MAX_LISTED_CHANGES} more" if len(names) > _MAX_LISTED_CHANGES else ""
    return f"code changed in {', '.join(names[:_MAX_LISTED_CHANGES])}{omitted}"


def delete_job_directory(directory: Path) -> None:
    """Delete the record first, so that an interrupted deletion does not leave a job that appears finished."""
    (directory / "record.json").unlink(missing_ok=True)
    if directory.exists():
        shutil.rmtree(directory)


def _select_job_directories(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if _KEY_PATTERN.fullmatch(path.name) and path.is_dir()]


def _is_temporary(path: Path) -> bool:
    return (
        path.name.startswith("checkpoint") or path.name in ("step.json", "error.json") or path.suffix == PARTIAL_SUFFIX
    )


def _is_model_intact(path: Path, expected: Record | None) -> bool:
    try:
        status = path.stat()
        if expected:
            is_unmodified = (status.st_size, status.st_mtime_ns) == (expected["bytes"], expected["modified_ns"])
            return is_unmodified or hash_file(path) == expected["sha256"]
        with path.open("rb") as file:  # Format 1 has no digest, but the safetensors header gives the file's size.
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, status.st_size)))
    except (FileNotFoundError, ValueError):
        return False
    data_size = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return bool(status.st_size == 8 + header_size + data_size)


def copy_job(source: Path, destination: Path, use_hard_links: bool = True) -> None:
    """Copy the record last, so that an interrupted copy does not appear finished."""
    files = [path for path in source.rglob("*") if path.is_file() and not _is_temporary(path)]
    delete_job_directory(destination)
    for file in sorted(files, key=lambda path: path.name == "record.json"):
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        if use_hard_links:
            with suppress(OSError):  # Another file system, or one without hard links.
                os.link(file, target)
        if not target.exists():
            with atomic_write(target) as temporary_path:
                shutil.copyfile(file, temporary_path)
                os.utime(temporary_path, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))
