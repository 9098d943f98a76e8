"""Write what DVC tracks for a table: its metrics, its plot data and links to its `--method` files."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import fmean

from reproduce.jobs.scripts import Script
from reproduce.search.selectors import ORACLE
from reproduce.tables.definitions import MAIN_ROWS
from reproduce.tables.fill import AVERAGE
from reproduce.tables.grid import get_row_label
from reproduce.tables.terms import Json
from robustcore.runtime.files import write_json


def write_metrics(document: Json, stem: Path, user_rows: Collection[str]) -> None:
    """Write each row's means over its columns as plot data, and the means of groups of rows as metrics.

    A paper's table has the groups `method` and `others`. Each of `user_rows`, or of a comparison, is a group.
    """
    is_oracle = {cell["row"]: cell["oracle"] for cell in document["cells"]}
    main_rows = [row for row in is_oracle if row in MAIN_ROWS] or [row for row in is_oracle if row.endswith("-quapl")]
    main_rows = main_rows or list(is_oracle)
    mark = " (oracle)" * bool(document.get("search") and document["search"]["selector"] == ORACLE)
    bars: dict[str, list[float]] = defaultdict(list)
    metrics: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell in document["cells"]:
        row, values = cell["row"], {cell["metric"]: cell["mean"], f"published_{cell['metric']}": cell["published"]}
        values |= {cell["audit"]["attack"]: cell["audit"]["mean"]} if "audit" in cell else {}
        for name, value in values.items():
            if value is not None and cell["column"] != AVERAGE and cell["metric"] != "threshold":
                bars[f"{get_row_label(cell)}{mark}: {name}"].append(value)
                if row in user_rows or not document["paper"]:
                    metrics[row + mark][name].append(value)
                elif row in main_rows:
                    metrics["method"][name].append(value)
                elif not name.startswith("published") and (not cell["oracle"] or is_oracle[main_rows[0]]):
                    metrics["others"][name].append(value)
    means = {group: {name: round(fmean(each), 2) for name, each in lists.items()} for group, lists in metrics.items()}
    write_json(stem.with_name(f"{stem.name}.json"), means)
    points = [{"row": name, "percent": round(fmean(each), 2)} for name, each in bars.items()]
    write_json(stem.with_name(f"{stem.name}-rows.json"), points)


def link_method_files(stem: Path, files: Iterable[Path]) -> None:
    """Make STEM-methods/ hold a symbolic link to each of `files` and to the local files that they import.

    dvc.yaml cannot derive dependencies from `pipeline.options`. It lists this directory as an output instead: editing a
    linked file changes the output, so DVC runs the stage again.
    """
    directory = stem.with_name(f"{stem.name}-methods")
    targets = sorted(
        {os.path.relpath(path, directory.resolve()) for file in files for path in Script.read(file.resolve()).sources}
    )
    write_json(directory / "files.json", targets)  # Git does not store an empty directory.
    for link in filter(Path.is_symlink, directory.iterdir()):
        link.unlink()
    for index, target in enumerate(targets):
        (directory / f"{index}.link").symlink_to(target)
