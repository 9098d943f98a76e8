"""Build the spec of a method that is defined in one file: a `CustomMethod` subclass and an optional `Settings` class.

The file is parsed and not imported, because it imports torch. Only its job runs it.
"""

import ast
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from robustcore.config import Config, CustomConfig
from robustcore.errors import UserError
from robustcore.jobs import JobSpec, Stage
from robustcore.protocol import BenchmarkProtocol
from robustmethods.settings_parser import evaluate_settings_class
from robustmethods.spec import MethodSpec

_METHOD_BASE = "CustomMethod"


class SettingValues(Config):
    """The validated values of a file's `Settings`, in a class that worker processes can unpickle."""

    model_config = ConfigDict(extra="allow")


class MethodConfig(CustomConfig):
    settings: SettingValues | None = Field(default=None, exclude_if=lambda settings: settings is None)


def load_file_spec(file: Path) -> MethodSpec:
    """Return the spec of a user's method. It receives the source images unless the protocol is source-free."""
    if not file.is_file():
        raise UserError(f"--method {file}: no such file.")
    class_name, settings_type, labels = _parse_file(file)
    stage = Stage("custom", f"{file.resolve()}:{class_name}")
    return MethodSpec(
        file.stem, partial(_build_job, file.stem, stage), file.stem, settings_type, "source-images", **labels
    )


def _build_job(name: str, stage: Stage, protocol: BenchmarkProtocol, settings: Config) -> JobSpec:
    data = {"target": protocol.target_split} | ({} if protocol.is_source_free else {"source": protocol.source_split})
    config = MethodConfig(
        schedule=protocol.student_schedule,
        augmentation=protocol.target_augmentation,
        attack=protocol.attack,
        settings=SettingValues(**values) if (values := settings.model_dump()) else None,
    )
    parents = {"start": protocol.build_source_model(protocol)}
    return protocol.trial.build_target_job(name, stage, config, protocol.network, data, parents)


def _parse_file(file: Path) -> tuple[str, type[Config], dict[str, Any]]:
    """Return the name of the file's method class, its settings class, and its display name and description."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}") from error
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    names = [name for name, node in classes.items() if _has_base(node, _METHOD_BASE)]
    if len(names) != 1:
        raise UserError(
            f"{file} must define one subclass of robustcore.custom.{_METHOD_BASE}, and defines {len(names)}."
        )
    labels = {"description": (ast.get_docstring(tree) or "").partition("\n")[0]}
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name("DISPLAY_NAME")], ast.Constant(str(display_name))):
                labels["display_name"] = display_name
    return names[0], evaluate_settings_class(tree, file), labels


def _has_base(node: ast.ClassDef, name: str) -> bool:
    return any(ast.unparse(base).split(".")[-1] == name for base in node.bases)
