"""Read the names of a model's outputs, in output order, from an option, a file or a Python value."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from os import PathLike, fspath
from os.path import isfile
from pathlib import Path
from typing import Any

from robustcore.errors import UserError, format_list

_INDEXED_LINE = re.compile(r'"?(\d+(?:\.\d+)?(?:E\+\d+)?)"?\s*(?:[,;\t]|: )\s*(.+)')
_IGNORED_PREFIXES = ("# ", "```", "sep=")  # A comment, a Markdown fence, and Excel's separator line.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ufeff]")


def parse_class_names(value: Any, origin: str = "--classes") -> tuple[str, ...]:
    """Return the names from `cat,dog`, a file's path, a sequence, or a dict from index to name or from name to index.

    `origin` names the option, keyword or attribute in error messages.
    """
    if isinstance(value, str | PathLike):
        text = fspath(value)
        if isfile(text):  # noqa: PTH113 - Path.is_file raises for a long list of names.
            value, origin = _read_class_file(Path(text)), f"{origin} {text}"
        elif "," in text:
            value = text.split(",")
        else:
            raise UserError(f"{origin} {text} is neither a file nor a comma-separated list of class names.")
    if isinstance(value, Mapping):
        value = _order_by_index(value, origin)
    if not isinstance(value, Iterable) or (isinstance(value, Set) and not hasattr(value, "mapping")):
        raise UserError(f"{origin} must list the class names in output order, not be of type {type(value).__name__}.")
    items = value.tolist() if hasattr(value, "tolist") else value
    names = tuple(unicodedata.normalize("NFC", str(item)).strip() for item in items)
    if len(names) < 2 or not all(names):
        raise UserError(f"{origin} needs at least 2 names, none of them empty.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{origin} uses one name for several outputs. Make these unique:{format_list(repeated)}")
    return names


def _order_by_index(mapping: Mapping[Any, Any], origin: str) -> list[Any]:
    """Return the names of a dict whose integer values, or else whose keys, are the indices."""
    has_index_values = all(hasattr(value, "__index__") for value in mapping.values())
    by_index = {str(int(index)): name for name, index in mapping.items()} if has_index_values else mapping
    by_index = {str(index): name for index, name in by_index.items()}
    indices = [str(index + ("0" not in by_index)) for index in range(len(mapping))]
    if by_index.keys() != set(indices):
        raise UserError(f"{origin} must map consecutive indices to names, or names to consecutive indices.")
    return [by_index[index] for index in indices]


def _read_class_file(path: Path) -> Any:
    """Read JSON, one comma-separated line, lines of `NAME`, or lines of `INDEX,NAME` with an optional header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            return json.loads(text)
    except ValueError as error:
        raise UserError(f"The classes file {path} is not valid UTF-8 text or JSON: {error}") from error
    lines = {number: line.strip().rstrip(",;\t ") for number, line in enumerate(text.split("\n"), start=1)}
    lines = {number: line for number, line in lines.items() if line and not line.startswith(_IGNORED_PREFIXES)}
    if len(lines) == 1:
        return [_unquote(name) for line in lines.values() for name in line.split(",")]
    is_indexed = 2 * sum(bool(_INDEXED_LINE.fullmatch(line)) for line in lines.values()) > len(lines)
    is_table = is_indexed or path.suffix.lower() in (".csv", ".tsv")
    names: dict[float, str] = {}
    for number, line in lines.items():
        match = _INDEXED_LINE.fullmatch(line) if is_indexed else None
        if is_indexed and not match and not names:  # A title or a header. The caller checks the count of names.
            continue
        index, field = (float(match[1]), match[2]) if match else (len(names), line)
        is_one_field = not is_table or re.fullmatch(r'"([^"]|"")*"|[^",;]*', field)
        if (is_indexed and not match) or index in names or not is_one_field or _CONTROL_CHARACTER.search(field):
            raise UserError(
                f"The classes file {path}, line {number}: {line!r} is not one `NAME` or one `INDEX,NAME` with a new "
                "index, in UTF-8 without control characters. In a table, quote a name that contains a separator."
            )
        names[index] = _unquote(field)
    if is_indexed and len(lines) > len(names) and 0 not in names:
        raise UserError(f"The classes file {path} starts with a line without an index. Remove it, or number from 0.")
    return {f"{index:g}": name for index, name in names.items()}


def _unquote(text: str) -> str:
    """Remove the double quotes that a spreadsheet puts around a CSV field."""
    match = re.fullmatch(r'\s*"(.*)"\s*', text)
    return match[1].replace('""', '"') if match else text
