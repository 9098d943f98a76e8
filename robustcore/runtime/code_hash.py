"""Hashes of the source that a job runs. They ignore comments, docstrings, layout and the Python version."""

import ast
import hashlib
from functools import cache
from itertools import accumulate
from pathlib import Path

from robustcore.runtime.sources import PROJECT_ROOT, PROJECT_SOURCES

_NO_EFFECT_ON_RESULTS = (
    "robustcore.data.download",
    "robustcore.errors",
    "robustcore.runtime.code_hash",
    "robustcore.runtime.files",
    "robustcore.runtime.terminal",
)


@cache
def hash_modules(*modules: str) -> dict[str, str]:
    """Return the digest of each of these modules, of their packages and of every project module that they import."""
    digests: dict[str, str] = {}
    stack = [name for module in modules for name in _list_prefixes(module)]
    while stack:
        module = stack.pop()
        if module not in digests and module not in _NO_EFFECT_ON_RESULTS and (parsed := _parse_module(module)):
            digests[module], imports = parsed
            stack += imports
    return dict(sorted(digests.items()))


def get_module_digest(module: str) -> str | None:
    """Return the digest of one project module, or None if it does not exist."""
    parsed = _parse_module(module)
    return parsed[0] if parsed else None


def list_module_paths(root: Path, module: str) -> tuple[Path, Path]:
    """Return the two files under `root` that can define `module`, in Python's order of precedence."""
    stem = root.joinpath(*module.split("."))
    return stem / "__init__.py", stem.with_name(f"{stem.name}.py")


def list_imports(tree: ast.AST, module: str, path: Path) -> list[str]:
    """Return the absolute name of all that `module` may import: modules, their packages, and imported attributes."""
    package = module.split(".")[: None if path.name == "__init__.py" else -1]
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            anchor = package[: len(package) + 1 - node.level] if node.level else []
            names += [".".join(filter(None, [*anchor, node.module, alias.name])) for alias in node.names]
    return [prefix for name in names for prefix in _list_prefixes(name)]


def _list_prefixes(module: str) -> list[str]:
    return list(accumulate(module.split("."), "{}.{}".format))


@cache
def _parse_module(module: str) -> tuple[str, list[str]] | None:
    for path in list_module_paths(PROJECT_ROOT, module):
        if path in PROJECT_SOURCES:
            tree = ast.parse(PROJECT_SOURCES[path])
            return hash_syntax_tree(tree), list_imports(tree, module, path)
    return None


def hash_syntax_tree(tree: ast.AST) -> str:
    return hashlib.sha256(repr(_canonicalize(tree)).encode()).hexdigest()[:16]


def _canonicalize(node: object) -> object:
    """Unlike `ast.dump`, omit empty fields, since each Python version adds some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _canonicalize(value)) for name, value in ast.iter_fields(node)]
        if isinstance(node, ast.JoinedStr):  # Some versions pad f-strings with empty strings.
            return [_canonicalize(part) for part in node.values if getattr(part, "value", None) != ""]
        return type(node).__name__, [(name, value) for name, value in fields if value not in (None, [])]
    if isinstance(node, list):
        return [_canonicalize(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
