"""Find the stored scores of a model file. A score counts only if it names the file's SHA-256."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reproduce.jobs.store import Store
from robustcore.config import NORM_NAMES
from robustcore.evaluation.intervals import compute_wilson_interval
from robustcore.jobs import EVALUATION
from robustcore.runtime.files import hash_file

Measurement = dict[str, Any]


def find_measurements(model_path: Path) -> list[Measurement]:
    """Return the scores from the `adapt` report beside the file, or from the store that contains it."""
    directory, digest = model_path.resolve().parent, hash_file(model_path)
    found = [*_read_report(directory / "report.json", digest), *_read_store(Store(directory.parent.parent), digest)]
    return [measurement for index, measurement in enumerate(found) if measurement not in found[:index]]


def _read_report(path: Path, digest: str) -> Iterator[Measurement]:
    try:
        report = json.loads(path.read_bytes())
        roles = [role for role, stored_digest in report["model_digests"].items() if stored_digest == digest]
    except (OSError, ValueError, KeyError, TypeError):  # No report, another program's, or one without digests.
        return
    for role in roles:
        for metric, score in (report["test"] or {}).get(role, {}).items():
            yield _build_measurement(metric, "test", score["percent"], score["n"], report)
    for metric in ("agreement", "stability") if "student" in roles else ():
        score, data = report[metric], "target, held out" if report["held_out"] else "target, training"
        yield _build_measurement(metric, data, score["percent"], score["n"], report) | score


def _read_store(store: Store, digest: str) -> Iterator[Measurement]:
    for record in filter(None, map(store.get_description, store.list_keys())):
        if record.get("stage") == EVALUATION.id and record.get("parent_models") == {"model": digest}:
            settings, result, split = record["settings"], record["result"], record["data"]["data"]
            data = "/".join(filter(None, (split[key] for key in ("dataset", "domain", "variant", "part"))))
            for name, score in result["scores"].items():
                metric = f"{name}-targeted" if settings["target_draws"] and name != "clean" else name
                yield _build_measurement(metric, data, score["accuracy"], result["n"], settings["threat"])


def _build_measurement(metric: str, data: str, percent: float, image_count: int, threat: dict[str, Any]) -> Measurement:
    interval = list(compute_wilson_interval(percent, image_count))
    measurement = {"metric": metric, "data": data, "percent": percent, "n": image_count, "interval": interval}
    if metric in ("clean", "agreement"):
        return measurement
    return measurement | {"norm": NORM_NAMES[threat.get("norm", "linf")], "eps": threat["eps"]}
