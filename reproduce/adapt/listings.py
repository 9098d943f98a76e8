"""Read labelled images from class directories or a list file, and map their labels to a model's outputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from robustcore.data import decoding, image_files, list_files
from robustcore.data.image_files import normalize_class_name
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError, format_count, format_list

PHOTO_SIZES = (256, 224)  # ImageNet's resize and crop
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


@dataclass(frozen=True)
class Listing:
    path: Path
    files: list[str]
    names: list[str]  # Each file's class directory, or its label in the list file.

    @property
    def is_numbered(self) -> bool:
        return all(name.isdecimal() for name in self.names)


def read_listing(path: Path, excluded: Iterable[Path] = ()) -> Listing:
    """Read a list file, or a directory of class directories without the `excluded` directories."""
    if not path.is_dir():
        entries = list_files.read_list(path)
        return Listing(path, [file for file, _ in entries], [label for _, label in entries])
    files = image_files.list_images(path, excluded)
    directories = [Path(file).relative_to(path).parts[:-1] for file in files]
    if files and all(parts[:1] == ("images",) and len(parts) > 1 for parts in directories):  # amazon/images/CLASS
        directories = [parts[1:] for parts in directories]
    unclassified = [file for file, parts in zip(files, directories, strict=True) if not parts]
    if unclassified or not files:
        raise UserError(
            f"{path} must hold one directory of images for each class, and no image outside them."
            f"{format_list(unclassified)}"
        )
    _reject_split_directories(path, set(directories))
    return Listing(path, files, [parts[0] for parts in directories])


def define_classes(listing: Listing) -> dict[str, str]:
    """Return the class name of each label of a source domain, in output order.

    The numbers of a list are named after their images' directories, if each has a directory of its own.
    """
    names = image_files.define_class_names(listing.names, listing.path)
    if len(names) < 2:
        raise UserError(f"{listing.path} holds 1 class, '{names[0]}'. Give images of two or more classes.")
    directories = _match_numbers_to_directories(listing)
    is_named = len({normalize_class_name(name) for name in directories.values()} - _SPLIT_NAMES) >= len(names) - 1
    return {name: directories[name] if is_named and len(directories) == len(names) else name for name in names}


def match_classes(
    listing: Listing, classes: tuple[str, ...] | int, source_classes: Mapping[str, str] | None = None
) -> tuple[list[int], tuple[str, ...]]:
    """Return each file's output index, and the name of each output.

    `classes` is the model's class names, or its output count if it has none. `source_classes` is the result of
    `define_classes` for the model's source images, whose class numbers then apply.
    """
    path, names = listing.path, listing.names
    if isinstance(classes, int):
        if listing.is_numbered:
            first = _infer_first_number(listing, classes)
            return [int(name) - first for name in names], tuple(str(first + index) for index in range(classes))
        if len(defined := image_files.define_class_names(names, path)) != classes:
            raise UserError(
                f"The model has {format_count(classes, 'output')} and {path} has "
                f"{format_count(len(defined), 'class')}. Give --classes, or a `classes` attribute on the model, "
                "with the name of each output in order."
            )
        classes = defined
    elif listing.is_numbered:
        names = _name_class_numbers(listing, classes, source_classes or {})
    return image_files.match_class_indices(names, classes, path), classes


def infer_preprocessing(files: list[str]) -> Preprocessing:
    """Small square images of one size are not resized. All others get ImageNet's preprocessing."""
    sizes = read_image_sizes(files)
    width, height = next(sizes, (0, 1))
    is_uniform = width == height <= PHOTO_SIZES[1] and all(size == (width, height) for size in sizes)
    return Preprocessing(width, width) if is_uniform else Preprocessing(*PHOTO_SIZES)


def read_image_sizes(files: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the width and height of each readable file. Decoding reports the others."""
    for file in files:
        with suppress(Exception), decoding.open_image(file) as image:
            yield image.size


def _reject_split_directories(root: Path, directories: set[tuple[str, ...]]) -> None:
    """Refuse a tree whose first level is splits or domains, with the classes one level down."""
    children: dict[str, set[str]] = defaultdict(set)
    for parts in directories:
        children[parts[0]] |= {normalize_class_name(name) for name in parts[1:] if name != "images"} - _SPLIT_NAMES
    splits = [name for name in children if normalize_class_name(name) in _SPLIT_NAMES]
    repeated = [name for name, count in Counter(n for names in children.values() for n in names).items() if count > 1]
    if len(splits) == len(children) > 1 or any(len(children[name]) > 1 for name in splits) or len(repeated) > 1:
        raise UserError(
            f"The directories of {root} look like splits or domains, not classes. Give one of them, or a list file "
            f"with the class of each image:{format_list([str(root / name) for name in sorted(splits or children)])}"
        )


def _match_numbers_to_directories(listing: Listing) -> dict[str, str]:
    """Pair a list's number with a directory if most images of each belong to the other.

    A majority suffices, so that a corrected label changes the class of one image only.
    """
    if listing.path.is_dir() or not listing.is_numbered:
        return {}
    directories = [Path(file).parent.name for file in listing.files]
    number_counts, directory_counts = Counter(listing.names), Counter(directories)
    return {
        number: directory
        for (number, directory), count in Counter(zip(listing.names, directories, strict=True)).items()
        if 2 * count > max(number_counts[number], directory_counts[directory])
    }


def _name_class_numbers(listing: Listing, classes: tuple[str, ...], source_classes: Mapping[str, str]) -> list[str]:
    """Return each file's class name. Published lists number their classes in any order, so directory names prevail."""
    numbers, indices = set(listing.names), {normalize_class_name(name): index for index, name in enumerate(classes)}
    directories = _match_numbers_to_directories(listing)
    known = {n: indices[key] for n, name in directories.items() if (key := normalize_class_name(name)) in indices}
    if known and len(directories) == len(numbers):
        return [directories[number] for number in listing.names]
    if source_classes and all(name.isdecimal() for name in source_classes):
        source_numbers = tuple(source_classes)
        return [
            classes[index] for index in image_files.match_class_indices(listing.names, source_numbers, listing.path)
        ]
    # If the model's classes are numbers too, only a list with all of them can be another numbering.
    is_complete_list = len(numbers) == len(classes) and not listing.path.is_dir()
    has_numeric_names = all(name.isdecimal() for name in classes)
    if set(map(normalize_class_name, numbers)) <= set(indices) or (has_numeric_names and not is_complete_list):
        return listing.names
    offsets = {int(number) - index for number, index in known.items()}
    if offsets and offsets not in ({0}, {1}):
        raise UserError(
            f"The class numbers of {listing.path} match neither the order of the model's classes nor the images' "
            "directories. Use class names as the labels."
        )
    first = _infer_first_number(listing, len(classes), offsets or {0, 1})
    return [classes[int(number) - first] for number in listing.names]


def _infer_first_number(listing: Listing, class_count: int, candidates: Iterable[int] = (0, 1)) -> int:
    """Return the class number of the first output, if only one of the `candidates` fits."""
    lowest, highest = min(map(int, listing.names)), max(map(int, listing.names))
    fitting = [first for first in candidates if first <= lowest and highest < first + class_count]
    if len(fitting) == 1:
        return fitting[0]
    advice = " They could count from 0 or from 1. Use class names as the labels, and name the model's classes."
    raise UserError(
        f"{listing.path} has class numbers from {lowest} to {highest}, and the model has "
        f"{format_count(class_count, 'output')}.{advice if fitting else ''}"
    )
