"""The plan: each job once, under its key, parents first.

A key is `IDENTITY-CODE`. The identity hashes the stage id, settings, seed, data and the parents' identities.
The code part hashes the source, the parents' keys and any changed dependencies.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reproduce.jobs import dependencies, migration
from reproduce.jobs.scripts import Script
from reproduce.jobs.store import Record, Store, format_changed_code
from reproduce.settings.params_file import flatten
from robustcore.config import Config
from robustcore.data.catalog import SplitSpec
from robustcore.errors import UserError
from robustcore.jobs import JobSpec, Stage
from robustcore.runtime import code_hash
from robustcore.runtime.files import hash_file

_DATA_READERS = ("robustcore.data.prepare", "robustcore.data.splits")


@dataclass(eq=False)
class Job:
    spec: JobSpec
    task: str  # The first task that requested the job.
    name: str  # Display name: task/row/seed.
    identity: str
    format_1_identity: str
    key: str
    parents: dict[str, "Job"]
    description: Record
    script: Script | None  # The user's file that defines the stage.
    outdated: str | None = None  # Why a stored result with the same identity is not valid.
    reused: bool = False  # True if this result or a parent's is of earlier code or of an earlier decoder's pixels.
    parameters: dict[str, Any] = field(default_factory=dict)  # For TensorBoard: the row's keys of params.yaml.

    def get_parameters(self) -> dict[str, Any]:
        """Return the flat settings of this job's model: by the keys of params.yaml if it is a row's, else its own."""
        model = self if self.spec.trains else self.parents.get("model", self)
        parameters = model.parameters or dict(flatten(model.description["settings"]))
        return {key: value if isinstance(value, int | float) else str(value) for key, value in parameters.items()}

    @property
    def creates_network(self) -> bool:
        """Whether the job builds `spec.network`, instead of continuing from a parent's model."""
        return self.spec.trains and "start" not in self.spec.parents


class Plan:
    def __init__(self, store: Store, reuse_outdated: bool = False) -> None:
        self.store, self.reuse_outdated = store, reuse_outdated
        self.jobs: dict[str, Job] = {}
        self._jobs_by_spec: dict[JobSpec, Job] = {}
        self._scripts: dict[str, Script] = {}

    def add(self, spec: JobSpec, task: str, name: str | None = None) -> Job:
        """Return the job for `spec`, which an earlier row or table may have added already."""
        if spec in self._jobs_by_spec:
            return self._jobs_by_spec[spec]
        parents = {role: self.add(parent, task) for role, parent in spec.parents.items()}
        location, _, definition = spec.stage.entry_point.rpartition(":")
        if location.endswith(".py") and location not in self._scripts:
            self._scripts[location] = Script.read(Path(location))
        script = self._scripts.get(location)
        stage = f"{spec.stage.id}:{script.path.name}:{definition}" if script else spec.stage.id
        inputs: Record = {
            "kind": spec.kind,
            "settings": describe_settings(spec.config),
            "seed": spec.seed,
            "data": {role: _describe_split(split) for role, split in spec.data.items()},
        }
        identity = hash_json(inputs | {"stage": stage}, {role: job.identity for role, job in parents.items()})[:16]
        if identity in self.jobs and script == self.jobs[identity].script:
            return self._jobs_by_spec.setdefault(spec, self.jobs[identity])
        if identity in self.jobs:
            raise UserError(f"Two method files have the name of {location}. Rename one of them.")

        format_1_identity = hash_json(
            inputs | {"function": migration.get_format_1_function(spec.stage, script)},
            {role: job.format_1_identity for role, job in parents.items()},
        )[:16]
        modules = [*(script.project_imports if script else [location]), "robustcore.models.model_file"]
        modules += [*_DATA_READERS] * bool(spec.data) + ["robustcore.training.loop"] * spec.trains
        versioned: Record = {
            "parents": {role: job.key for role, job in parents.items()},
            "code": code_hash.hash_modules(*modules),
            "method_code": script.file_digests if script else {},
        }
        description = {"stage": stage, "function": spec.stage.entry_point, **inputs, **versioned}
        key, name = self._make_key(identity, versioned, script), _make_display_name(spec, task, name, parents)
        job = Job(spec, task, name, identity, format_1_identity, key, parents, description, script)
        self._compare_stored_versions(job)
        self.mark_reused(job)
        self.jobs[identity] = self._jobs_by_spec[spec] = job
        return job

    def add_evaluation(
        self, model: Job, task: str, name: str, stage: Stage, config: Config, data: dict[str, SplitSpec]
    ) -> Job:
        """Add a job that evaluates the trained `model`."""
        parent = model.spec
        spec = JobSpec(
            "evaluate", name, stage, config, parent.seed, parent.network, data=data, parents={"model": parent}
        )
        return self.add(spec, task)

    def _make_key(self, identity: str, versioned: Record, script: Script | None) -> str:
        """Derive a further key for as long as the job stored under a key has dependencies that changed."""
        digest = hash_json(versioned)
        while True:
            key = f"{identity}-{digest[:8]}"
            if not (changed := dependencies.find_changed(self.store.get_dependencies(key), script, self.store.workdir)):
                return key
            digest = hash_json(digest, changed)

    def _compare_stored_versions(self, job: Job) -> None:
        """Set `job.outdated` and `job.reused`. With `reuse_outdated`, switch to the newest usable stored key."""
        store = self.store
        keys = [*store.list_versions(job.identity), *store.list_versions(job.format_1_identity)]
        if store.is_finished(job.key) or not (keys := list(filter(store.is_finished, keys))):
            return
        keys.sort(key=lambda key: store.read_record(key)["finished"], reverse=True)
        stored_code, current_code = store.read_record(keys[0]).get("method_code", {}), job.description["method_code"]
        changed = [name for name, digest in stored_code.items() if current_code.get(name) != digest]
        changed += dependencies.find_changed(store.get_dependencies(keys[0]), job.script, store.workdir)
        changed += store.list_changed_modules(keys[0])
        job.outdated = format_changed_code(changed) if changed else "a job that it depends on runs again"
        usable_keys = [key for key in keys if store.read_record(key)["parents"] == job.description["parents"]]
        if self.reuse_outdated and usable_keys:
            job.key, job.reused = usable_keys[0], True

    def mark_reused(self, job: Job) -> None:
        """Set `job.reused` if a parent has it, or if the job read pixels that an earlier decoder prepared."""
        has_old_pixels = any(name.startswith(dependencies.PIXELS) for name in self.store.get_dependencies(job.key))
        job.reused |= has_old_pixels or any(parent.reused for parent in job.parents.values())

    def is_finished(self, job: Job) -> bool:
        return self.store.is_finished(job.key)

    def list_pending_jobs(self) -> list[Job]:
        return [job for job in self.jobs.values() if not self.is_finished(job)]

    def get_result(self, job: Job) -> dict[str, Any]:
        return dict(self.store.read_record(job.key)["result"])

    def summarize_jobs(self) -> list[dict[str, Any]]:
        return [
            {
                "key": job.key,
                "kind": job.spec.kind,
                "name": job.name,
                "done": self.is_finished(job),
                "outdated": job.outdated,
            }
            for job in self.jobs.values()
        ]

    def describe_provenance(self) -> dict[str, Any]:
        """Return the commits, hardware, precision, time and memory of the finished jobs."""
        keys = [job.key for job in self.jobs.values() if self.is_finished(job)]
        records = [self.store.read_record(key) for key in keys]
        trained = [record for record in records if record["kind"] != "evaluate"]
        return {
            "commits": sorted({record["commit"] for record in records}),
            "hardware": sorted({record["hardware"] for record in records}),
            "training_precision": sorted({record["precision"] for record in trained}),
            "seconds": round(sum(record["seconds"] for record in records)),
            "peak_memory_gb": max((record["peak_memory_gb"] for record in records), default=0),
            "peak_device_memory_gb": max((record.get("peak_device_memory_gb") or 0 for record in records), default=0),
            "keys": keys,
        }


def describe_settings(config: Config) -> dict[str, Any]:
    """Return the settings as the identity hashes them: a local weights file enters by content."""
    settings = config.model_dump()
    weights = settings.get("network", {}).get("weights", "none")
    if weights not in ("none", "imagenet") and not weights.startswith("hf:"):
        if not (path := Path(weights).expanduser()).is_file():
            raise UserError(
                f"No file of weights is at '{path}'. Give a file, 'imagenet', 'none' or hf:OWNER/REPO/FILE."
            )
        settings["network"]["weights"] = f"sha256:{hash_file(path)}"
    return settings


def _make_display_name(spec: JobSpec, task: str, row: str | None, parents: dict[str, Job]) -> str:
    if not spec.trains and "model" in parents:
        return f"{parents['model'].name}-{spec.name}"
    domains = task.partition(":")[0] if spec.kind == "source" else task.replace(":", "-to-")
    return f"{domains}/{row or spec.name}/seed{spec.seed}"


def _describe_split(split: SplitSpec) -> dict[str, Any]:
    domain = split.domain
    return {
        "dataset": domain.dataset,
        "domain": domain.name,
        "variant": domain.variant,
        "classes": len(domain.classes),
        "split": [domain.train, domain.test],
        "part": split.part,
        "size": [domain.stored_side(split.size), split.size],
        "labelled": split.labelled,
    }


def hash_json(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
