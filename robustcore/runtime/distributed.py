"""Data-parallel runs on several processes, as `torchrun` or `accelerate launch` starts them.

Rank 0 runs the command, and the other ranks wait for its calls to `run_on_all_ranks`. Within such a call every rank
holds the whole batch and computes the whole loss. Only passes through the network are sharded, so a loss that
couples the images of a batch has the same value as in one process.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from robustcore.errors import TrainingError, UserError
from robustcore.runtime import terminal

P = ParamSpec("P")
T = TypeVar("T")

_PROCESS_GROUP_TIMEOUT = timedelta(days=30)  # Rank 0 may wait for a download, a lock or a prompt.
_COLLECTIVE_ERRORS = (UserError, TrainingError)  # These are raised on all ranks at the same point.
_in_collective_call = False


def get_world_size() -> int:
    """Return the number of ranks that take part in the current call."""
    return dist.get_world_size() if _in_collective_call else 1


def get_rank() -> int:
    return dist.get_rank() if _in_collective_call else 0


def get_launched_world_size() -> int:
    """Return the number of ranks that `run_on_all_ranks` reaches."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) if dist.is_initialized() else 0


def run_in_process_group(command: Callable[[], None]) -> None:
    """Join the launcher's process group. Rank 0 runs `command`, and the other ranks serve its collective calls."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
    try:
        if dist.get_rank() == 0:
            command()
        else:
            terminal.console.quiet = terminal.bar.disable = True
            while call := _broadcast(None):
                with suppress(*_COLLECTIVE_ERRORS):
                    _run_collective_call(*call)
    finally:
        if not _in_collective_call:  # Otherwise one rank failed alone, and the launcher terminates the others.
            if dist.get_rank() == 0:
                _broadcast(None)
            dist.destroy_process_group()


def run_on_all_ranks(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` on every rank. The function and its arguments are pickled."""
    if not dist.is_initialized():
        return function(*args, **kwargs)
    return _run_collective_call(*_broadcast((function, args, kwargs)))


def is_desynchronized() -> bool:
    """After an error from `run_on_all_ranks`, return whether the other ranks are still in that call."""
    return _in_collective_call


@contextmanager
def run_locally() -> Iterator[None]:
    """Run the block on this rank alone, with a world size of 1."""
    global _in_collective_call
    previous, _in_collective_call = _in_collective_call, False
    try:
        yield
    finally:
        _in_collective_call = previous


def map_sharded(function: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """Return `function(*batch)` for a function of single images, with each rank computing one shard of the rows.

    Shards are interleaved, so that each shard of concatenated clean and adversarial images holds both kinds.
    """
    if not 1 < get_world_size() <= len(batch[0]):
        return function(*batch)
    # Dropout on shards of unequal size would make the ranks' random streams diverge.
    with torch.random.fork_rng(devices=[batch[0].device] if batch[0].is_cuda else []):
        shard = function(*(tensor[get_rank() :: get_world_size()] for tensor in batch))
    return _Gather.apply(shard, len(batch[0]))


def is_local_batch(batch_index: int) -> bool:
    """Return whether this rank processes that batch, in a pass over a data set."""
    return batch_index % get_world_size() == get_rank()


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over all ranks."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


@torch.no_grad()
def all_reduce_mean(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor by its mean over all ranks, in one collective."""
    if get_world_size() > 1 and (tensors := list(tensors)):
        mean = all_reduce_sum(torch.cat([tensor.flatten() for tensor in tensors])) / get_world_size()
        for tensor, part in zip(tensors, mean.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: Tensor, row_count: int) -> Tensor:
        gathered = shard.new_zeros(row_count, *shard.shape[1:])
        gathered[get_rank() :: get_world_size()] = shard
        return all_reduce_sum(gathered)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Parameter gradients are averaged over the ranks afterwards, whereas the shards' contributions must add up.
        return gradient[get_rank() :: get_world_size()] * get_world_size(), None


def _broadcast(value: object) -> Any:
    """Return rank 0's `value` on every rank."""
    objects = [value]
    dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def _run_collective_call(function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    global _in_collective_call
    _in_collective_call = True
    try:
        result = function(*args, **kwargs)
    except _COLLECTIVE_ERRORS:
        _in_collective_call = False
        raise
    _in_collective_call = False
    return result
