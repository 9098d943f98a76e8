"""Find image files in directory trees, and match class names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from robustcore.data import decoding
from robustcore.errors import UserError, format_count, format_list
from robustcore.runtime.terminal import log_message

# HEIC and JPEG XL need a Pillow plugin. Without one they are reported as unreadable, not left out of the data.
IMAGE_SUFFIXES = tuple(
    f".{name}"
    for names in (
        "jpg jpeg jpe jfif jfi jif pjpeg pjp mpo jp2 j2k jpf jpx j2c jpc png apng gif webp avif",
        "bmp dib tif tiff ppm pgm pbm pnm pfm tga pcx qoi sgi ras dds heic heif hif jxl",
    )
    for name in names.split()
)
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
_WORKDIR_OUTPUTS = ("store", "steps", "figures", "tables", "tensorboard", "downloads", "logs", "locks", "origins")


def walk_files(root: Path, excluded: Iterable[Path] = ()) -> Iterator[str]:
    """Yield each file at or under `root` in sorted order, visiting each directory once.

    Skips hidden and system files, the `excluded` directories, and the outputs in a work directory.
    """
    if root.is_file():
        yield str(root)
        return
    real_root = Path(os.path.realpath(root))
    visited = {real_root, *real_root.parents, *(Path(os.path.realpath(path)) for path in excluded)}
    for directory, subdirectories, names in os.walk(root, followlinks=True, onerror=_raise_error):
        is_workdir = "locks" in subdirectories and ("speeds.json" in names or {"store", "data"} <= {*subdirectories})
        candidates, real_directory = sorted(subdirectories), Path(os.path.realpath(directory))
        subdirectories.clear()
        for name in candidates:
            target = Path(os.path.realpath(real_directory / name))
            is_link = target != real_directory / name
            is_alias = is_link and (real_directory.is_relative_to(target) or _is_visible_under(target, real_root))
            if not (_is_hidden(name) or is_alias or target in visited or (is_workdir and name in _WORKDIR_OUTPUTS)):
                visited.add(target)
                subdirectories.append(name)
        for path in (os.path.join(directory, name) for name in sorted(names) if not _is_hidden(name)):
            if os.path.isfile(path):  # noqa: PTH113
                yield path
            elif not os.path.exists(path):  # noqa: PTH110
                raise UserError(f"{path} is a broken link to {Path(path).readlink()}. Repair or remove it.")


def iterate_images(root: Path, excluded: Iterable[Path] = ()) -> Iterator[str]:
    """Yield each image file under `root`, then log the files that are not images."""
    skipped = []
    for path in walk_files(root, excluded):
        if path.lower().endswith(IMAGE_SUFFIXES) or _is_image_without_suffix(path):
            yield path
        else:
            skipped.append(path)
    if skipped:
        log_message(f"Skipped {format_count(len(skipped), 'file')} without an image suffix:{format_list(skipped, 3)}")


def list_images(root: Path, excluded: Iterable[Path] = ()) -> list[str]:
    return list(iterate_images(root, excluded))


def normalize_class_name(name: str) -> str:
    """Fold letter case, Unicode form, leading zeros and word separators. `B-` is not `B`, and `1-2` is not `12`."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    if folded.isdecimal():
        return str(int(folded))
    words = re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", " ", folded)
    return re.sub(r"(?<!\d) | (?!\d)", "", words)


def match_class_indices(names: Sequence[str], classes: Sequence[str], location: Path | str) -> list[int]:
    """Return the index in `classes` of each name: that of the equal name, or else of the equivalent one."""
    exact, equivalent = defaultdict(list), defaultdict(list)
    for index, name in enumerate(classes):
        exact[name].append(index)
        equivalent[normalize_class_name(name)].append(index)
    matches = {name: exact[name] or equivalent[normalize_class_name(name)] for name in sorted(set(names))}
    if unknown := [name for name, indices in matches.items() if not indices]:
        expected = ", ".join([*classes[:5], "..."] if len(classes) > 5 else classes)
        raise UserError(
            f"{location} has classes that are not among the {len(classes)} expected ({expected}). "
            f"Rename or remove them:{format_list(unknown)}"
        )
    if ambiguous := [name for name, indices in matches.items() if len(indices) > 1]:
        raise UserError(
            f"{location} has class names that match several outputs of the model. "
            f"Give each output a distinct name:{format_list(ambiguous)}"
        )
    return [matches[name][0] for name in names]


def define_class_names(names: Iterable[str], location: Path | str) -> tuple[str, ...]:
    """Return the distinct names: in numeric order if all are integers, or else in the order of ImageFolder."""
    classes = sorted(set(names))
    counts = Counter(map(normalize_class_name, classes))
    if equivalent := [ascii(name) for name in classes if counts[normalize_class_name(name)] > 1]:
        raise UserError(
            f"{location} has class names that differ only in letter case, separators or Unicode form. "
            f"Merge them if they are one class, or else rename them:{format_list(equivalent)}"
        )
    return tuple(sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def _is_visible_under(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and not any(map(_is_hidden, path.relative_to(root).parts))


def _is_image_without_suffix(path: str) -> bool:
    if re.search(r"\.[A-Za-z]\w*~?$", path):
        return False
    try:
        with decoding.open_image(path):
            return True
    except Exception:
        return False


def _raise_error(error: OSError) -> None:
    raise error
