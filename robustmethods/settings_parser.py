"""Read the `Settings` class of a method file without importing the file, which imports torch."""

import ast
from pathlib import Path
from typing import Any

from robustcore.config import Config
from robustcore.errors import UserError

_SETTINGS_CLASS = "Settings"
_SETTINGS_IMPORTS = ("typing", "pydantic", "robustcore.config", "robustmethods.spec", "robustmethods.later.config")


def evaluate_settings_class(tree: ast.Module, file: Path) -> type[Config]:
    """Return the `Settings` class of `file`, whose syntax tree is `tree`, or `Config` if it has none."""
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module in _SETTINGS_IMPORTS]
    imported_names = {alias.asname or alias.name for node in imports for alias in node.names}
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    bases = {ast.unparse(base).split(".")[-1] for base in getattr(classes.get(_SETTINGS_CLASS), "bases", [])}
    if not any(base == "Config" or (base in imported_names and base.endswith("Settings")) for base in bases):
        return Config
    namespace: dict[str, Any] = {"__name__": file.stem}
    try:
        exec(compile(ast.Module([*imports, classes[_SETTINGS_CLASS]], []), file, "exec"), namespace)
        namespace[_SETTINGS_CLASS]()
    except Exception as error:
        raise UserError(
            f"{file}: every field of {_SETTINGS_CLASS} needs a default, and the class may only use names that are "
            f"imported from {', '.join(_SETTINGS_IMPORTS)}: {error}"
        ) from error
    return namespace[_SETTINGS_CLASS]
