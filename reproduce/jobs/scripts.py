"""A user's Python file with the local modules that it imports: read once, hashed, and run in isolation."""

import ast
import importlib
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from robustcore.errors import UserError, make_unknown_name_error
from robustcore.runtime import code_hash
from robustcore.runtime.sources import PROJECT_PACKAGES, PROJECT_ROOT, SnapshotLoader, import_from_snapshot

_MAIN_MODULE = "__user_file__"
_LIBRARY_DIRECTORIES = [
    *(Path(directory).resolve() for directory in [*site.getsitepackages(), site.getusersitepackages()]),
    Path(ast.__file__).resolve().parent,
    *(PROJECT_ROOT / package for package in PROJECT_PACKAGES),
]


def is_library_path(path: Path) -> bool:
    """Return whether a resolved path belongs to the standard library, an installed package or this project."""
    return any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)


@dataclass(frozen=True)
class Script:
    path: Path
    sources: dict[Path, bytes]  # Snapshot of the file and of each local module that it imports.
    digests: dict[str, str]  # Code hash of the same files, by module name.
    project_imports: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> "Script":
        """Follow the import statements into the file's directory, and into local directories on `sys.path`."""
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        path = path.resolve()
        roots = [path.parent, *(root for entry in sys.path if not is_library_path(root := Path(entry).resolve()))]
        sources, digests, project_imports = {}, {}, set()
        stack = [(_MAIN_MODULE, path)]
        while stack:
            module, file = stack.pop()
            if module in digests:
                continue
            source = sources[file.resolve()] = file.read_bytes()
            try:
                tree = ast.parse(source, file)
            except (SyntaxError, ValueError) as error:
                raise UserError(f"{file} is not valid Python: {error}") from error
            digests[module] = code_hash.hash_syntax_tree(tree)
            for name in code_hash.list_imports(tree, module, file):
                if name.partition(".")[0] in PROJECT_PACKAGES:
                    project_imports.add(name)
                    continue
                candidates = (candidate for root in roots for candidate in code_hash.list_module_paths(root, name))
                if found := next(filter(Path.is_file, candidates), None):
                    stack.append((name, found))
        return cls(path, sources, digests, tuple(sorted(project_imports)))

    @cached_property
    def file_digests(self) -> dict[str, str]:
        """The digests under names that do not depend on the directory."""
        return {self.path.name if name == _MAIN_MODULE else name: digest for name, digest in self.digests.items()}

    @contextmanager
    def import_definition(self, name: str) -> Iterator[Any]:
        """Run the snapshot and yield its function or class `name`.

        Within the block, the file's neighbours take precedence over equally named modules, and `print` writes to
        standard error. Afterwards `sys.path` and those modules are as before.
        """
        directory, original_path = self.path.parent, list(sys.path)
        neighbours = {_MAIN_MODULE, *_list_neighbours(directory)}
        hidden = {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] in neighbours}
        original_modules = set(sys.modules)
        sys.path.insert(0, str(directory))
        importlib.invalidate_caches()
        try:
            with import_from_snapshot(neighbours, self.sources), redirect_stdout(sys.stderr):
                module = sys.modules[_MAIN_MODULE] = ModuleType(_MAIN_MODULE)
                module.__file__ = str(self.path)
                SnapshotLoader(_MAIN_MODULE, self.path, self.sources[self.path]).exec_module(module)
                definitions = {key: value for key, value in vars(module).items() if callable(value)}
                if name not in definitions:
                    raise make_unknown_name_error(f"function of {self.path}", name, definitions)
                yield definitions[name]
        finally:
            roots = [directory, *(Path(entry).resolve() for entry in sys.path if entry not in original_path)]
            imported = set(sys.modules) - original_modules
            for key in [key for key in imported if _is_local_module(sys.modules[key], roots)]:
                del sys.modules[key]
            sys.modules.update(hidden)
            sys.path[:] = original_path


def _list_neighbours(directory: Path) -> set[str]:
    """Return the top-level module names that `directory` provides."""
    names = {path.stem for path in directory.glob("*.py")}
    for path in filter(Path.is_dir, directory.iterdir()):
        # A directory without __init__.py yields to an installed package of its name, as in any import.
        module = sys.modules.get(path.name)
        with suppress(PermissionError):
            if module is None or (path / "__init__.py").exists() or _is_local_module(module, [Path(path.anchor)]):
                names.add(path.name)
    return names - {"__main__", *PROJECT_PACKAGES, *sys.stdlib_module_names}


def _is_local_module(module: ModuleType, roots: list[Path]) -> bool:
    attributes = getattr(module, "__dict__", {})  # getattr on a lazy module would import its content.
    location = attributes.get("__file__")
    if not location and attributes.get("__spec__"):
        location = next(iter(attributes["__spec__"].submodule_search_locations or ()), None)
    if not isinstance(location, str) or not Path(location).is_absolute():
        return False
    path = Path(location).resolve()
    return not is_library_path(path) and any(path.is_relative_to(root) for root in roots)
