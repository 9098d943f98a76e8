"""A checkpoint file that is written atomically and at a bounded cost."""

import io
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from robustcore.runtime.files import atomic_write
from robustcore.runtime.terminal import log_message

MIN_INTERVAL_SECONDS = 5.0
INTERVAL_FACTOR = 100  # Minimum checkpoint interval, as a multiple of the last write time.


class CheckpointFile:
    def __init__(self, path: Path) -> None:
        self.path, self.next_save_time = path, time.monotonic() + MIN_INTERVAL_SECONDS

    def load(self) -> dict[str, Any] | None:
        """Return the saved state on the CPU, or None if the file is missing or damaged."""
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load does not verify the checksums.
                if archive.testzip() is None:
                    return dict(torch.load(self.path, map_location="cpu", weights_only=True))
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError):
            pass
        log_message(f"{self.path} is damaged, so its job restarts from the beginning.", "yellow")
        return None

    def is_due(self) -> bool:
        return time.monotonic() >= self.next_save_time

    def save(self, state: dict[str, Any]) -> None:
        start_time = time.monotonic()
        buffer = io.BytesIO()  # torch.save raises no OSError on a full disk, whereas a plain write does.
        torch.save(state, buffer)
        with atomic_write(self.path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        end_time = time.monotonic()
        self.next_save_time = end_time + max(MIN_INTERVAL_SECONDS, INTERVAL_FACTOR * (end_time - start_time))
