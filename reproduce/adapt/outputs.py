"""The output directory of `adapt`, in which no file is replaced without the user's consent."""

import filecmp
import json
import os
import shutil
from pathlib import Path
from typing import Any

from reproduce.adapt.page import GENERATOR_TAG
from reproduce.jobs.plan import Job, Plan
from robustcore.errors import UserError
from robustcore.runtime.files import atomic_write, write_json
from robustcore.runtime.terminal import confirm, log_message

MODEL_FILES = {"unadapted": "unadapted.safetensors", "teacher": "teacher.safetensors", "student": "model.safetensors"}


class OutputDirectory:
    """The constructor checks for conflicts, so that they stop the command before it trains."""

    def __init__(self, path: Path, plan: Plan, jobs: dict[str, Job], overwrite: bool) -> None:
        self._plan, self._jobs, self._overwrite = plan, jobs, overwrite
        self._report_path, self._has_written_models = path / "report.json", False
        self._page_path, self.model_paths = path / "report.html", {role: path / MODEL_FILES[role] for role in jobs}
        self._approved_paths: set[Path] = set()
        if os.path.lexists(path) and not (path.is_dir() and os.access(path, os.W_OK)):
            raise UserError(f"--out {path} is not a writable directory.")
        self._check_report()
        self._confirm_replacement()
        path.mkdir(parents=True, exist_ok=True)

    def write_models(self) -> None:
        """Copy the models from the store, once all of them are trained."""
        if self._has_written_models or not all(map(self._plan.is_finished, self._jobs.values())):
            return
        self._check_report()
        if self._confirm_replacement():  # Another command may have written here since the first check.
            for path in (self._report_path, self._page_path):  # They describe the replaced models.
                path.unlink(missing_ok=True)
        for role, job in self._jobs.items():
            with atomic_write(self.model_paths[role]) as temporary_path:
                shutil.copyfile(self._plan.store.get_model_path(job.key), temporary_path)
        self._has_written_models = True
        log_message(f"Wrote {', '.join(map(str, reversed(self.model_paths.values())))}")

    def write_report(self, document: dict[str, Any], page: str) -> None:
        self._check_report()
        write_json(self._report_path, document)
        self._plan.store.register_output(self._report_path)
        with atomic_write(self._page_path) as temporary_path:
            temporary_path.write_bytes(page.encode())
        log_message(f"Wrote {self._report_path}, {self._page_path}")

    def _check_report(self) -> None:
        page_path = self._page_path
        if page_path.exists() and not (page_path.is_file() and GENERATOR_TAG.encode() in page_path.read_bytes()):
            raise UserError(f"{page_path} was not written by `adapt`. Move it, or choose another --out.")
        try:
            is_product_file = {"format_version", "models", "agreement"} <= set(
                json.loads(self._report_path.read_bytes())
            )
        except FileNotFoundError:
            return
        except (ValueError, TypeError):
            is_product_file = False
        if not is_product_file:
            raise UserError(f"{self._report_path} was not written by `adapt`. Move it, or choose another --out.")

    def _confirm_replacement(self) -> set[Path]:
        """Return the existing files that differ from this run's models, after the user has approved replacing them."""
        conflicts = {
            path
            for role, job in self._jobs.items()
            if (path := self.model_paths[role]).exists()
            and not (
                self._plan.is_finished(job)
                and filecmp.cmp(path, self._plan.store.get_model_path(job.key), shallow=False)
            )
        }
        if directories := sorted(filter(Path.is_dir, conflicts)):
            raise UserError(f"{directories[0]} is a directory. Move it, or choose another --out.")
        if not self._overwrite and (unapproved := conflicts - self._approved_paths):
            conflict = f"{min(unapproved)} is another model."
            confirm(f"{conflict} Replace it?", f"{conflict} Choose another --out, or pass --overwrite.")
        self._approved_paths |= conflicts
        return conflicts
