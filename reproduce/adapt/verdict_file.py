"""The CSV file of `evaluate --per-image`, with one line for each image."""

import csv
import os
import re
from pathlib import Path

from torch import Tensor

from reproduce.adapt.evaluation_inputs import NamedDataset
from reproduce.output import escape_csv_formula
from robustcore.errors import UserError
from robustcore.runtime.files import atomic_write

_TEXT_COLUMNS = ("path", "class", "predicted")
_HEADER_PATTERN = re.compile(rb"path,class,predicted,clean((,[a-z0-9-]+)+,worst_case)?(,certified)?\r?\n")
_MAX_HEADER_BYTES = 4096


def check_verdict_path(path: Path) -> None:
    """Raise a UserError unless `path` can be written, and is new, empty or an earlier file of verdicts."""
    parent = next(filter(Path.exists, path.resolve().parents))
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"--per-image {path}: {parent} is not a writable directory.")
    if path.is_file():
        with path.open("rb") as file:
            if not (header := file.readline(_MAX_HEADER_BYTES)) or _HEADER_PATTERN.fullmatch(header):
                return
    if path.exists():
        raise UserError(f"--per-image {path} exists and was not written by `evaluate`. Name a new file.")


def write_verdicts(path: Path, data: NamedDataset, predictions: Tensor, masks: dict[str, Tensor]) -> None:
    """Write each of `masks` as a column, in which 1 means that the image is classified correctly."""
    check_verdict_path(path)
    classes = [[data.classes[index] for index in indices.tolist()] for indices in (data.labels, predictions)]
    rows = zip(data.names, *classes, *(mask.int().tolist() for mask in masks.values()), strict=True)
    with (
        atomic_write(path.resolve()) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        csv.writer(file).writerows([[*_TEXT_COLUMNS, *masks], *(map(escape_csv_formula, row) for row in sorted(rows))])
