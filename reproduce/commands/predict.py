"""`reproduce predict`."""

import csv
import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from reproduce.adapt.prediction import MarkedPrediction, Prediction, predict
from reproduce.output import escape_csv_formula
from robustcore.errors import escape_control_characters

_COLUMNS = ("path", "class", "confidence", "unfamiliar")


def run(model: Path, paths: list[Path], device: str, as_json: bool, reference: Path | None = None) -> None:
    predictions = predict(model, paths, device, reference)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Preserve the bytes of file names that are not UTF-8.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    (_print_json if as_json else _print_csv)(predictions, _COLUMNS if reference else _COLUMNS[:-1])


def _print_csv(predictions: Iterable[Prediction | MarkedPrediction], columns: tuple[str, ...]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    escape = escape_control_characters if sys.stdout.isatty() else str
    for path, label, *values in predictions:
        writer.writerow([escape_csv_formula(escape(path)), escape_csv_formula(escape(label)), *map(json.dumps, values)])


def _print_json(predictions: Iterable[Prediction | MarkedPrediction], columns: tuple[str, ...]) -> None:
    """Print one array with an image on each line, and close it even if an error follows."""
    print("[", end="")
    try:
        for index, prediction in enumerate(predictions):
            print("," * bool(index), json.dumps(dict(zip(columns, prediction, strict=True))), sep="\n", end="")
    finally:
        print("\n]")
