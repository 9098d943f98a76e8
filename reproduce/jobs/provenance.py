"""The software and hardware that a job's record names."""

import json
import os
import platform
import resource
import subprocess
import tomllib
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from shutil import which
from typing import TYPE_CHECKING, Any

from robustcore.runtime.sources import PROJECT_ROOT

if TYPE_CHECKING:
    import torch

    from robustcore.training.method import Method

_PACKAGES = ("torch", "torchvision", "timm", "accelerate", "pyautoattack", "numpy", "pillow")


def describe_execution(device: "torch.device", method: "Method | None", seconds: float) -> dict[str, Any]:
    """Return the record's fields for a job that has just run. `method` is None if it ran no training loop."""
    import torch

    from robustcore.runtime import devices

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # The peak since the process started.
    device_gb = round(torch.cuda.max_memory_reserved(device) / 1e9, 2) if device.type == "cuda" else None
    return {
        **describe_software(),
        "hardware": devices.describe_device(device),
        "precision": "bf16" if method and method.dtype == torch.bfloat16 else "fp32",
        "execution": method.execution_info if method else {},
        "seconds": round(seconds, 1),
        "peak_memory_gb": round(host_bytes / 1e9, 2),
        "peak_device_memory_gb": device_gb,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }


@cache
def describe_software() -> dict[str, Any]:
    """Return `commit` and `versions`. Works in a copy of the source without .git or package metadata."""
    versions = {"python": platform.python_version(), "robust-uda": _get_project_version()}
    versions |= {name: _get_installed_version(name) for name in _PACKAGES}
    commit = os.environ.get("REPRODUCE_COMMIT")
    if not commit and (PROJECT_ROOT / "COMMIT").exists():  # The Docker build writes this file.
        commit = (PROJECT_ROOT / "COMMIT").read_text().strip()
    if not commit and (PROJECT_ROOT / ".git").exists() and which("git"):
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True).stdout.strip()
    if not commit:  # pip records the commit of a package that it installs from a git URL.
        with suppress(metadata.PackageNotFoundError, KeyError):
            origin = json.loads(metadata.distribution("robust-uda").read_text("direct_url.json") or "{}")
            commit = origin["vcs_info"]["commit_id"][:7]
    return {"commit": commit or f"release {versions['robust-uda']}", "versions": versions}


def _get_project_version() -> str:
    path = PROJECT_ROOT / "pyproject.toml"
    project = tomllib.loads(path.read_text()).get("project", {}) if path.exists() else {}
    return project["version"] if project.get("name") == "robust-uda" else _get_installed_version("robust-uda")


def _get_installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
