"""CUDA graph capture."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def capture_graph(function: Callable[[], None], pool_owner: torch.cuda.CUDAGraph | None = None) -> torch.cuda.CUDAGraph:
    """Record the kernels that `function` launches, without running them. Memory is shared with `pool_owner`."""
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the current stream even if the capture fails.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool_owner.pool() if pool_owner else None, capture_error_mode="thread_local"),
    ):
        function()
    return graph


@contextmanager
def record_device_waits() -> Iterator[list[str]]:
    """Yield a list that, after the block, holds the file and line of each wait, which would break a capture."""
    locations: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    locations += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
