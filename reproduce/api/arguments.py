"""Convert the API's keyword arguments to the values that the commands take."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from robustcore.errors import UserError

AnyPath = str | os.PathLike[str]


def to_path(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Expected a path, not a value of type {type(path).__name__}.")
    return Path(path).expanduser()


def to_optional_path(path: AnyPath | None) -> Path | None:
    return None if path is None else to_path(path)


def to_integer(value: Any, keyword: str, minimum: int, maximum: float = math.inf) -> int | None:
    """Return an optional integer keyword, checked against the range of the command's option."""
    number = to_builtin(value)
    if number is not None and not (type(number) is int and minimum <= number <= maximum):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise UserError(f"{keyword}={value!r} must be an integer {bounds}.")
    return number


def resolve_workdir(workdir: AnyPath | None) -> Path:
    return to_path(workdir or os.environ.get("REPRODUCE_WORKDIR") or "work")


def resolve_data_directory(data: AnyPath | None) -> Path | None:
    return to_optional_path(data or os.environ.get("REPRODUCE_DATA") or None)


def to_list(value: Any) -> list[Any]:
    """Return the items of a sequence, an array or a tensor. A string, a path or a number is one item."""
    value = to_builtin(value)
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def join_with_commas(value: Any) -> str | None:
    return ",".join(map(str, to_list(value))) or None


def format_assignments(settings: Mapping[str, Any] | None) -> list[str]:
    """Return `settings` as the `key=value` arguments of `--set`."""
    assignments = []
    for key, value in (settings or {}).items():
        try:
            text = yaml.safe_dump([to_builtin(value)], default_flow_style=True, width=math.inf)
        except yaml.YAMLError as error:
            raise UserError(f"settings[{key!r}]={value!r} is not a number, string, path, list or dict.") from error
        assignments.append(f"{key}={text.strip()[1:-1]}")
    return assignments


def to_builtin(value: Any) -> Any:
    """Replace NumPy and torch values, paths, tuples and mappings with built-in types, recursively."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {to_builtin(key): to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_builtin(item) for item in value]
    return value
