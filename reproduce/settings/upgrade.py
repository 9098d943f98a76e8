"""Carry a user's edits from a copy of version 0.3.1's params.yaml over to the shipped file.

In 0.3.1, `adapt` chose epsilon, the network and the augmentation in code. A copy of that file has none of them in
`own-small` and `own-photos`, so a user's images would get the values of the benchmarks' blocks.
"""

from functools import cache
from pathlib import Path

from reproduce.settings.params_file import Blocks, read_params_file


def upgrade_blocks(blocks: Blocks, shipped: Blocks) -> Blocks | None:
    """Return `shipped` with the values that the user changed, or None if `blocks` is no copy of 0.3.1's file."""
    original = _load_original_blocks()
    edits = _subtract_blocks(blocks, original)
    unchanged_count = _count_values(blocks) - _count_values(edits)
    is_closer_to_shipped = _count_values(_subtract_blocks(blocks, shipped)) <= _count_values(edits)
    if is_closer_to_shipped or 2 * unchanged_count < _count_values(original):
        return None
    return {scope: shipped.get(scope, {}) | edits.get(scope, {}) for scope in shipped | edits}


@cache
def _load_original_blocks() -> Blocks:
    return read_params_file(Path(__file__).with_name("params-0.3.1.yaml"))[0]


def _subtract_blocks(blocks: Blocks, other: Blocks) -> Blocks:
    """Return the values of `blocks` that `other` lacks or gives differently."""
    return {
        scope: {key: value for key, value in block.items() if (key, value) not in other.get(scope, {}).items()}
        for scope, block in blocks.items()
    }


def _count_values(blocks: Blocks) -> int:
    return sum(map(len, blocks.values()))
