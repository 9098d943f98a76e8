"""Snapshots of source files, so that the code that runs is the code that was hashed, even after an edit."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

PROJECT_ROOT = Path(__file__).resolve().parents[2]
PROJECT_PACKAGES = ("robustcore", "robustmethods", "ucat", "sourcefree", "reproduce")
# Read once, when the process starts. Python also keeps each module as it was first imported.
PROJECT_SOURCES = {path: path.read_bytes() for name in PROJECT_PACKAGES for path in (PROJECT_ROOT / name).rglob("*.py")}


class SnapshotLoader(SourceFileLoader):
    """Compile the given source. The bytecode cache is bypassed: it misses an edit made within the same second."""

    def __init__(self, name: str, path: Path, source: bytes) -> None:
        super().__init__(name, str(path))
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


@dataclass(eq=False)
class _SnapshotFinder:
    packages: Collection[str]
    sources: Mapping[Path, bytes]
    use_bytecode_cache: bool

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not spec.origin or (file := Path(spec.origin).resolve()) not in self.sources:
            return None
        if self.use_bytecode_cache and file.read_bytes() == self.sources[file]:
            return None
        spec.loader = SnapshotLoader(name, file, self.sources[file])
        return spec


@contextmanager
def import_from_snapshot(
    packages: Collection[str] = PROJECT_PACKAGES, sources: Mapping[Path, bytes] = PROJECT_SOURCES
) -> Iterator[None]:
    """Within the block, import the modules of the top-level `packages` from `sources` instead of their files."""
    finder = _SnapshotFinder(packages, sources, use_bytecode_cache=sources is PROJECT_SOURCES)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
