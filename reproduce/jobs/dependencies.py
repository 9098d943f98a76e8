"""Inputs that are known only once a job runs, like those in a compiler's depfile: files, Hub weights and pixels.

A dependency is named `hf:OWNER/REPO/FILE`, `method:PATH` for a path relative to the directory of the user's method,
`pixels:DIRECTORY` for prepared images of an earlier decoder, or by the path with which it was opened.
Its digest is None if the file does not exist, or if the pixels are current.
"""

import ast
import glob
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from reproduce.jobs.scripts import Script, is_library_path
from robustcore.config import Network
from robustcore.runtime.files import hash_file

Dependencies = dict[str, str | None]
PIXELS = "pixels:"
_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr")
_open_listeners: list[Callable[[Path, int], None]] = []


def find_changed(recorded: Dependencies, script: Script | None, workdir: Path) -> Dependencies:
    """Return the current digest of each dependency that differs from its record. Needs no network."""
    changed = {}
    for name, digest in recorded.items():
        if name.startswith("hf:"):
            current = _hash_cached_hub_file(name) or digest  # A machine without the weights can still read results.
        elif name.startswith(PIXELS):
            current = hash_outdated_pixels([workdir / name.removeprefix(PIXELS)], workdir).get(name)
        elif script and name.startswith("method:"):
            current = _hash_optional_file(script.path.parent / name.removeprefix("method:"))
        else:
            current = _hash_optional_file(Path(name))
        if current != digest:
            changed[name] = current
    return changed


def hash_outdated_pixels(directories: Iterable[Path], workdir: Path) -> Dependencies:
    """A key hashes the present decoder. Return a digest for each prepared directory that another one wrote."""
    from robustcore.data.cache import is_current

    return {
        f"{PIXELS}{directory.relative_to(workdir)}": hash_file(directory / "manifest.json")
        for directory in directories
        if (directory / "manifest.json").exists() and not is_current(directory)
    }


def hash_hub_weights(network: Network) -> Dependencies:
    """Return the digests of the cached Hub files from which `network` is initialised."""
    names = [network.weights] if network.weights.startswith("hf:") else []
    if network.weights == "imagenet":
        import timm

        if (config := timm.get_pretrained_cfg(network.backbone)) and config.hf_hub_id:
            files = filter(None, ["model.safetensors", config.hf_hub_filename, "pytorch_model.bin"])
            names = [f"hf:{config.hf_hub_id}/{file}" for file in files]
    return {name: digest for name in names if (digest := _hash_cached_hub_file(name))}


@contextmanager
def record_opened_files(
    script: Script, settings: Iterable[object], workdir: Path, dependencies: Dependencies, on_change: Callable[[], None]
) -> Iterator[None]:
    """Add each file that the script reads to `dependencies`, unless the script also writes it.

    Python reports its own `open` calls. A C library's are invisible, so each file that a string in the script or in
    `settings` names counts as read too, unless it changes within the block.
    """
    code_files = {str(path) for path in script.sources}
    excluded = [*map(Path, _SYSTEM_DIRECTORIES), *(workdir.resolve() / name for name in ("data", "store"))]
    outputs: set[str] = set()

    def get_name(path: Path) -> str | None:
        """Return the dependency's name, or None for a file that is no input of the method."""
        resolved = path.resolve()
        if resolved in script.sources or is_library_path(resolved) or resolved.is_dir():
            return None
        if any(resolved.is_relative_to(root) and not script.path.is_relative_to(root) for root in excluded):
            return None
        is_neighbour = path.is_absolute() and resolved.is_relative_to(script.path.parent)
        return f"method:{resolved.relative_to(script.path.parent)}" if is_neighbour else str(path)

    def handle_open(path: Path, flags: int) -> None:
        if path.parent.name == "__pycache__":  # A module that no import statement names.
            if path.suffix != ".pyc":
                return
            path = Path(source_from_cache(str(path)))
        stack = traceback.walk_stack(sys._getframe())
        if not (name := get_name(path)) or not any(frame.f_code.co_filename in code_files for frame, _ in stack):
            return
        if flags & (os.O_WRONLY | os.O_CREAT):
            outputs.add(name)
            dependencies.pop(name, None)
        elif name not in outputs:
            named_files.pop(name, None)
            if name not in dependencies:
                dependencies[name] = _hash_optional_file(path)
                on_change()

    named_files = {
        name: (path, path.stat().st_mtime_ns)
        for path in _find_named_files(script, settings)
        if (name := get_name(path))
    }
    dependencies |= {name: hash_file(path) for name, (path, _) in named_files.items()}
    _install_audit_hook()
    _open_listeners.append(handle_open)
    try:
        yield
    finally:
        _open_listeners.clear()
        for name, (path, modified_ns) in named_files.items():
            if not path.exists() or path.stat().st_mtime_ns != modified_ns:
                dependencies.pop(name, None)
                on_change()


def _find_named_files(script: Script, settings: Iterable[object]) -> list[Path]:
    """Resolve each string against the script's directory, the current one, and the directories that strings name."""
    patterns = {glob.escape(value) for value in settings if isinstance(value, str)}
    for node in (node for source in script.sources.values() for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            parts = [getattr(part, "value", None) for part in getattr(node, "values", [node])]
            pattern = "".join(glob.escape(part) if isinstance(part, str) else "*" for part in parts)
            if pattern.strip("*/.") and ("*" not in pattern or "." in pattern.rpartition("*")[2]):
                patterns.add(pattern)

    def expand_patterns(root: Path) -> list[Path]:
        usable = (pattern for pattern in sorted(patterns) if pattern.isprintable())
        return [root / name for pattern in usable for name in glob.glob(pattern, root_dir=root)]  # noqa: PTH207

    paths = [*expand_patterns(script.path.parent), *expand_patterns(Path())]
    paths += [path for directory in filter(Path.is_dir, paths) for path in expand_patterns(directory)]
    return [path for path in paths if path.is_file() and os.access(path, os.R_OK)]


@cache
def _install_audit_hook() -> None:
    """Python cannot remove an audit hook, so one is installed per process, and is idle without a listener."""

    def dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _open_listeners and not isinstance(arguments[0], int):
            listener = _open_listeners.pop()  # The listener opens files itself.
            try:
                with suppress(ValueError):  # An invalid path, which `open` will report.
                    listener(Path(os.fsdecode(arguments[0])), arguments[2])
            finally:
                _open_listeners.append(listener)

    sys.addaudithook(dispatch_event)


def _hash_optional_file(path: Path) -> str | None:
    return hash_file(path) if path.is_file() else None


def _hash_cached_hub_file(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    owner, _, remainder = name.removeprefix("hf:").partition("/")
    repository, _, file = remainder.partition("/")
    cached = try_to_load_from_cache(f"{owner}/{repository}", file)
    if not isinstance(cached, str):
        return None
    # The cache names a large file by its SHA-256.
    return blob.name if len((blob := Path(cached).resolve()).name) == 64 else hash_file(blob)
