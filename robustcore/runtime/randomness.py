"""Every random draw is a function of the seed and the step, which makes resuming exact."""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on all of `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def make_generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


def reseed(device: torch.device, *parts: object) -> None:
    """Reseed the global random streams, which augmentation, attack noise and dropout use."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def sample_batch_indices(count: int, batch_size: int, step: int, seed: int) -> Tensor:
    """Return batch `step` of an infinite stream over `count` items, which is shuffled again for each epoch."""
    first, offset = divmod(step * batch_size, count)
    last = ((step + 1) * batch_size - 1) // count
    permutations = [_get_permutation(count, seed, epoch_index) for epoch_index in range(first, last + 1)]
    return (permutations[0] if first == last else torch.cat(permutations))[offset : offset + batch_size]


@lru_cache(maxsize=4)
def _get_permutation(count: int, seed: int, epoch_index: int) -> Tensor:
    return torch.randperm(count, generator=make_generator(seed, epoch_index))
