"""Read list files: one image path and its label on each line, as plain text, CSV or TSV."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache
from pathlib import Path, PureWindowsPath

from robustcore.data.image_files import IMAGE_SUFFIXES, normalize_class_name
from robustcore.errors import UserError, format_count, format_list

_DELIMITERS = "\t,;|"
_LABEL_HEADER = re.compile(r"(label|class|category|target|y)(name|id|idx|index|number)?")
_SPACED_LINE = re.compile(rf"""["']?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))["']?\s+(.+)""", re.IGNORECASE)
# A missing value, a negative or fractional number, several numbers, or a trailing comment.
_INVALID_LABEL = re.compile(r"|n/a|nan|null|#.*|\?|-|[-\u2212]\d+|[-\d.]+([\s,;.|]+[-\d.]+)+|.*\s#.*", re.IGNORECASE)


def read_list(path: Path) -> list[tuple[str, str]]:
    """Return each entry's image file and label. A path from another machine is located by its trailing components."""
    roots = [path.parent, *path.resolve().parents[1:3], path.with_name(path.stem.removesuffix("_labels"))]
    roots.append(path.with_name("images"))
    find_child = cache(_find_child)

    def find_file(root: Path, parts: tuple[str, ...]) -> Path | None:
        for part in parts[:-1]:
            root = find_child(root, part)
        return file if parts and (file := _find_child(root, parts[-1])).is_file() else None

    entries, missing = [], []
    first_entries: dict[Path, tuple[tuple[str, ...], str]] = {}
    anchor: tuple[Path, int] | None = None  # The root directory, and the number of leading components that it replaces.
    for line_number, name, label in _parse_entries(path):
        parts = PureWindowsPath(name).parts if "\\" in name else Path(name).parts
        candidates = ((root, start) for start in range(len(parts)) for root in roots)
        anchor = anchor or next(((root, start) for root, start in candidates if find_file(root, parts[start:])), None)
        file = (anchor and find_file(anchor[0], parts[anchor[1] :])) or find_file(path.parent, parts)
        if not file:
            missing.append(name)
        elif first_entries.setdefault(file, (parts, label)) != (parts, label):
            raise UserError(f"{path}, line {line_number}: {file} is also listed with another label or path.")
        else:
            entries.append((str(file), label))
    if missing:
        raise UserError(
            f"{format_count(len(missing), 'image')} of {path} cannot be found. "
            f"Put the list in or beside the image directory:{format_list(missing)}"
        )
    label_counts = Counter(label for _, label in entries)
    words = [label for label in label_counts if not label.isdecimal()]
    if words and all(label_counts[word] == 1 for word in words) and len(entries) > 2 * len(words):
        raise UserError(f"{path} has class numbers, and these labels that are not numbers:{format_list(words)}")
    if not entries:
        raise UserError(f"{path} lists no images. Each line must hold an image path and its class name or number.")
    return entries


def _parse_entries(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, image path and label of each entry. Lines above the first entry are the header."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save the list as UTF-8.") from error

    def is_local_file(name: str) -> bool:
        return len(name.encode()) < 256 and (path.parent / name).is_file()

    header, has_entries = "", False
    for line_number, line in enumerate(lines, start=1):
        if not line.strip(f'{_DELIMITERS}" \xa0\x1a'):
            continue
        row = _split_line(line, lambda name: name.lower().endswith(IMAGE_SUFFIXES)) or _split_line(line, is_local_file)
        if line.lstrip().startswith("#") and not (row and row[2].startswith("#") and is_local_file(row[2])):
            continue
        # A line that ends in a file name and a number is a faulty entry, not a title.
        if not (row or has_entries or re.search(r"\.[A-Za-z]\w*([\s,;]+\d+)?\s*$|/.*[,;\t]", line)):
            header = line
            continue
        has_entries = True
        label = row and _select_label(*row, header)
        if not row or label is None or _INVALID_LABEL.fullmatch(label):
            raise UserError(
                f"{path}, line {line_number}: expected an image path and one class name or non-negative integer, "
                f"or a header with one column named 'label'; got {line[:120]!r}"
            )
        yield line_number, row[2], label


def _split_line(line: str, is_image: Callable[[str], bool]) -> tuple[list[str], str, str] | None:
    """Return the fields, the delimiter and the image path for the first delimiter that isolates an image path."""
    for delimiter in _DELIMITERS + " ":
        if delimiter == " ":
            match = _SPACED_LINE.fullmatch(line.strip())
            fields = [field.strip("\"' ") for field in (match.groups() if match else line.rsplit(maxsplit=1))]
        else:
            fields = _split_fields(line, delimiter) if delimiter in line else []
        if len(list(filter(None, fields))) > 1 and (name := next(filter(is_image, fields), None)):
            return fields, delimiter, name
    return None


def _split_fields(line: str, delimiter: str) -> list[str]:
    return [
        field.strip() for field in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _select_label(fields: list[str], delimiter: str, name: str, header: str) -> str | None:
    """Return the field under the header's label column, or else the only field beside the path. `2.0` becomes `2`."""
    titles = list(map(normalize_class_name, _split_fields(header, delimiter)))
    columns = [index for index, title in enumerate(titles) if _LABEL_HEADER.fullmatch(title)]
    if len(columns) > 1:  # Class names are unambiguous, whereas class numbers depend on an order.
        columns = [index for index in columns if titles[index].endswith("name")]
    has_header = len(titles) == len(fields)
    if has_header and len(columns) == 1 and len(fields) > 2:
        labels = [fields[columns[0]]]
    elif has_header and (
        len(list(filter(None, titles))) > 2 or (titles[0] in ("", "id", "index") and fields[0].isdecimal())
    ):
        labels = []  # No column is named as the label, or the only candidate is a row index.
    else:
        labels = [field for field in fields if field and field != name]
    if len(labels) != 1:
        return None
    if re.fullmatch(r"\+?\d{1,18}([.,]\d+)?([eE]\+\d\d)?", labels[0]):
        number = Decimal(labels[0].replace(",", "."))
        return str(int(number)) if number == int(number) else None
    return labels[0]


def _find_child(directory: Path, name: str) -> Path:
    """Return `directory / name`, or the only entry with an equivalent name, such as `Real World` for `Real_World`."""
    child = directory / name
    if child.exists() or not directory.is_dir():
        return child
    if name.lower().endswith(IMAGE_SUFFIXES):  # Listing the directory for each missing image would take quadratic time.
        names = (name, child.stem + child.suffix.lower(), child.stem + child.suffix.upper())
        spellings = (unicodedata.normalize(form, candidate) for candidate in names for form in ("NFC", "NFD"))
        return next((directory / spelling for spelling in spellings if (directory / spelling).exists()), child)
    matches = [entry for entry in directory.iterdir() if normalize_class_name(entry.name) == normalize_class_name(name)]
    return matches[0] if len(matches) == 1 else child
