"""Read the tensors of a third-party checkpoint. No pickled code runs."""

import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from robustcore.errors import UserError

# Key components added by DataParallel, torch.compile, FSDP and activation checkpointing, or by a pickled nn.Module.
_WRAPPER_NAMES = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_WRAPPER_NAMES |= {"_modules", "_parameters", "_buffers"}
# torch cannot list the globals of its legacy (not ZIP) format, so the common ones are assumed.
_LEGACY_GLOBALS = ["argparse.Namespace", "collections.defaultdict", "builtins.dict", "numpy.dtype", "numpy.ndarray"]
_LEGACY_GLOBALS += [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")
]
_MODULES_WITH_TUPLE_STATE = ("numpy.", "functools.", "torch._C.")


class _MappingPlaceholder:
    """Unpickles an instance of an unknown class as an OrderedDict of its items, with its attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _OpaquePlaceholder:
    """Unpickles an instance of an unknown class as an empty object."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return every tensor of a safetensors or torch.save file by its dotted key, such as `state_dict.conv1.weight`."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        tensors = dict(_iterate_tensors(load_file(path) if is_safetensors else _unpickle(path), [], ()))
    except Exception as error:  # Unpickling arbitrary bytes can raise any exception type.
        raise UserError(
            f"{path} is truncated, is not a checkpoint, or holds Python objects that are not safe to load "
            f"({type(error).__name__}). Pass a safetensors file or the output of torch.save(model.state_dict())."
        ) from error
    if not tensors:
        raise UserError(f"{path} holds no tensors.")
    return tensors


def _unpickle(path: Path) -> object:
    """Load with torch's restricted unpickler, and with a placeholder for each global that it does not allow."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _LEGACY_GLOBALS
    placeholders: list[Any] = [
        (_OpaquePlaceholder if name.startswith(_MODULES_WITH_TUPLE_STATE) else _MappingPlaceholder, name)
        for name in names
    ]
    with torch.serialization.safe_globals(placeholders), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _iterate_tensors(value: object, key: list[str], ancestor_ids: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(part for part in key if part not in _WRAPPER_NAMES), value.detach()
    elif isinstance(value, dict | list | tuple) and id(value) not in ancestor_ids:
        items = (
            [*value.items(), *getattr(value, "__dict__", {}).items()] if isinstance(value, dict) else enumerate(value)
        )
        for name, item in items:
            yield from _iterate_tensors(item, [*key, *str(name).split(".")], (*ancestor_ids, id(value)))
