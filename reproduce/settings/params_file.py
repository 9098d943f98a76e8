"""Read a params.yaml and `--set` assignments into flat blocks with known keys."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from reproduce.settings.strict_yaml import read_value, read_yaml
from robustcore.config import Config
from robustcore.data import catalog
from robustcore.errors import UserError, make_unknown_name_error

PROFILES = ("paper", "quick", "demo")
FlatSettings = dict[str, Any]  # Values by dotted key.
Blocks = dict[tuple[str, str], FlatSettings]  # By profile and scope.

_TOP_LEVEL_KEYS = ("pipeline", "methods", "profiles")  # Only DVC reads `pipeline`.
_SCOPES = ("all", "photos", *catalog.BENCHMARKS, catalog.OWN_SMALL, catalog.OWN_PHOTOS)


def read_params_file(path: Path) -> tuple[Blocks, list[Path]]:
    """Return the file's blocks, and the method files that it registers."""
    document = _require_mapping(read_yaml(path), str(path))
    for key in document:
        if key not in _TOP_LEVEL_KEYS:
            raise make_unknown_name_error(f"key of {path}", str(key), _TOP_LEVEL_KEYS)
    method_files = document.get("methods", [])
    if not isinstance(method_files, list):
        raise UserError(f"{path}: methods must be a list of files, such as [mine.py].")
    blocks = {}
    for profile, scopes in _require_mapping(document.get("profiles"), f"{path}: profiles").items():
        if profile not in PROFILES:
            raise make_unknown_name_error(f"profile in {path}", str(profile), PROFILES)
        for scope, block in _require_mapping(scopes, f"{path}: profiles.{profile}").items():
            _check_scope(str(scope), path)
            location = f"{path}: profiles.{profile}.{scope}"
            items = list(flatten(_require_mapping(block, location)))
            keys = [key for key, _ in items]
            if repeated := [key for key in keys if keys.count(key) > 1]:
                raise UserError(f"{location}: '{repeated[0]}' is given twice.")
            blocks[profile, scope] = dict(items)
    return blocks, [path.parent / str(file) for file in method_files]


def parse_assignment(assignment: str) -> FlatSettings:
    key, equals, text = assignment.partition("=")
    if not equals or not text.strip():
        raise UserError(f"--set {assignment} has no value. Write key=value, as in --set ucat.margin=5.")
    return dict(flatten({key.strip(): read_value(text)}))


def check_keys(block: FlatSettings, known_keys: Collection[str], location: str) -> None:
    for key in block:
        if key not in known_keys:
            # A key that lacks its block, or a block that lacks its key, is a closer match than any misspelling.
            nearest = [name for name in known_keys if name.endswith(f".{key}") or name.startswith(f"{key}.")]
            choices = " or ".join(f"'{name}'" for name in nearest[:4] or get_close_matches(key, known_keys, 1, 0))
            raise UserError(f"{location}: unknown setting '{key}'. Did you mean {choices}?")


def flatten(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten_settings(settings: Config, prefix: str = "") -> FlatSettings:
    """Return all values by dotted key, including those that `model_dump` omits. An optional block is one value."""
    flat: FlatSettings = {}
    for name, value in settings:
        is_block = isinstance(value, Config) and isinstance(type(settings).model_fields[name].annotation, type)
        flat |= flatten_settings(value, f"{prefix}{name}.") if is_block else {prefix + name: value}
    return flat


def _require_mapping(value: object, location: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{location} must be a block of `key: value` lines. Start from the params.yaml of robust-uda.")
    return value


def _check_scope(scope: str, path: Path) -> None:
    benchmark, _, task = scope.partition("/")
    if benchmark not in _SCOPES:
        raise make_unknown_name_error(f"block in {path}", benchmark, _SCOPES)
    if task and task not in (tasks := catalog.list_tasks(benchmark)):
        raise make_unknown_name_error(f"task of {benchmark} in {path}", task, tasks)
