"""Passes over a whole data set, such as feature extraction, that resume after an interruption."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from torch import Tensor

from robustcore.runtime import distributed
from robustcore.runtime.checkpoints import CheckpointFile

_checkpoint_paths: ContextVar[Iterator[Path] | None] = ContextVar("checkpoint_paths", default=None)


@contextmanager
def checkpoint_passes(directory: Path) -> Iterator[None]:
    """Save the passes of this block in `directory`. Each run of the block must make the same passes in order."""
    name = f"checkpoint-rank{distributed.get_rank()}of{distributed.get_world_size()}"
    token = _checkpoint_paths.set(directory / f"{name}-pass{index}.pt" for index in itertools.count())
    try:
        yield
    finally:
        _checkpoint_paths.reset(token)


def iterate_remaining_rows(outputs: list[Tensor], batch_size: int) -> Iterator[slice]:
    """Restore the saved rows of the [N, ...] `outputs`, and yield each batch of rows that the caller has to fill."""
    paths, row_count, first_row = _checkpoint_paths.get(), len(outputs[0]), 0
    checkpoint = CheckpointFile(next(paths)) if paths else None
    state = checkpoint.load() if checkpoint else None
    if state and state["batch_size"] == batch_size:
        first_row = state["next_row"]
        for output, saved in zip(outputs, state["outputs"], strict=True):
            output.copy_(saved)
    for start in range(first_row, row_count, batch_size):
        end = min(start + batch_size, row_count)
        yield slice(start, end)
        if checkpoint and (checkpoint.is_due() or (end == row_count and checkpoint.path.exists())):
            checkpoint.save({"outputs": outputs, "next_row": end, "batch_size": batch_size})
