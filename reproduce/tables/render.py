"""Render a table in the terminal and as Markdown, CSV, LaTeX and JSON, escaping names for each format."""

import csv
import io
import re
from itertools import chain
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from reproduce.experiment import get_task_name
from reproduce.output import escape_csv_formula, make_output_console
from reproduce.tables import claims
from reproduce.tables.grid import Grid, build_grid, get_row_label
from reproduce.tables.latex import COLUMNS_PER_BLOCK, render_latex
from reproduce.tables.notes import describe_protocols, list_notes
from reproduce.tables.terms import Json
from robustcore.runtime.files import write_json, write_text

SUFFIXES = (".md", ".csv", ".tex", ".json")
SEEDS_SUFFIX = ".seeds.csv"
_TERM_FIELDS = ("norm", "eps", "attack", "backbone")


def show(document: Json) -> None:
    console, grid = make_output_console(), build_grid(document)
    name_width = max(len(line) for row in grid.rows for line in row[0])
    cell_width = max(len(line) for row in grid.rows for cell in [*row[1:], grid.header] for line in cell)
    columns = max(1, (console.width - name_width - 3) // (cell_width + 3))
    console.print(document["title"], style="bold", soft_wrap=True)
    for block in grid.split_columns(columns if columns < 2 else columns - columns % 2):
        table = Table(*block.header, box=box.HORIZONTALS, show_lines=True, pad_edge=False)
        for row in block.rows:
            table.add_row(*(Text.assemble(first, *((f"\n{line}", "dim") for line in rest)) for first, *rest in row))
        console.print(table)
    notes = list_notes(document) if "finished" in document else list(describe_protocols(document))
    for line in notes + [f"Deviation: {text}" for text in document["deviations"]]:
        console.print(line, soft_wrap=True)


def write_files(document: Json, stem: Path) -> None:
    write_json(stem.with_suffix(".json"), document)  # First, because it identifies the other files as ours.
    for suffix, render in {".md": render_markdown, ".csv": render_csv, ".tex": render_latex}.items():
        write_text(stem.with_suffix(suffix), render(document))
    if document["sweep"]:
        write_text(stem.with_suffix(SEEDS_SUFFIX), render_seeds_csv(document))


def render_markdown(document: Json) -> str:
    lines = [f"# {_escape_markdown(document['title'])}", ""]
    for block in build_grid(document).split_columns(COLUMNS_PER_BLOCK + 1):
        lines += _render_markdown_grid(block)
    lines += [f"- {_escape_markdown(note)}" for note in list_notes(document)]
    if document["deviations"]:
        lines += ["", "## Deviations", "", *(f"- {_escape_markdown(text)}" for text in document["deviations"])]
    return "\n".join(lines) + "\n"


def render_claims_markdown(results: list[Json]) -> str:
    lines = [*_render_markdown_grid(claims.build_summary_grid(results)), claims.METHOD_NOTE, ""]
    for claim in results:
        if claim["results"]:
            lines += [f"### {claim['text']}", "", *_render_markdown_grid(claims.build_evidence_grid(claim))]
    return "\n".join(lines)


def _render_markdown_grid(grid: Grid) -> list[str]:
    rows = [list(map(_escape_markdown, grid.header)), ["---"] * len(grid.header)]
    rows += [["<br>".join(map(_escape_markdown, cell)) for cell in row] for row in grid.rows]
    return [f"| {' | '.join(row)} |" for row in rows] + [""]


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax outside `code spans`."""
    special = r"`[^`|\n]*`|([\\`*<>|&~$]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|(?<=\])[(\[])"
    return re.sub(special, lambda match: f"\\{match[1]}" if match[1] else match[0], text.replace("\n", " "))


def render_csv(document: Json) -> str:
    """Return one line for each cell."""
    fields = ["row", "column", "metric", "mean", "std", "n", "published", "verdict", "oracle", "outdated"]
    audit_name, tasks, lines = _get_audit_column(document), set(map(get_task_name, document["tasks"])), []
    for cell in document["cells"]:
        by_task, audit = document["departures"].get(get_row_label(cell), {}), cell.get("audit", {})
        departures = by_task.get(cell["column"], []) if cell["column"] in tasks else chain(*by_task.values())
        line = {name: cell[name] for name in fields} | dict(
            zip(("low", "high"), cell["interval"] or [None, None], strict=True)
        )
        line |= {audit_name: audit.get("mean")} | {
            f"{audit_name}_{name}": audit.get(name) for name in ("n", "gap", "lower")
        }
        line |= {name: cell[name] for name in ("extra", *_TERM_FIELDS)}
        line |= {"precisions": " ".join(cell["precisions"]), "collapsed": bool(cell["collapsed"])}
        line |= {
            "departures": "; ".join(dict.fromkeys(departures)),
            "seeds": " ".join(map(str, cell["finished_seeds"])),
        }
        line |= _describe_software(document) | _get_swept_values(document, cell)
        if search := document.get("search"):
            selected = ("-" if each["selected"] is None else str(each["selected"]) for each in cell["selections"])
            line |= {"search": search["count"], "selector": search["selector"], "selected": " ".join(selected)}
        lines.append(line)
    return _format_csv(list(lines[0]), lines)


def render_seeds_csv(document: Json) -> str:
    """Return the tidy table of a sweep: one line for each finished seed of each cell."""
    audit_name, software, lines = _get_audit_column(document), _describe_software(document), []
    for cell in document["cells"]:
        audit = cell.get("audit", {})
        audits = dict(zip(audit.get("finished_seeds", []), audit.get("values", []), strict=True))
        for seed, value in zip(cell["finished_seeds"], cell["values"], strict=True):
            measured = {
                "seed": seed,
                "value": value,
                audit_name: audits.get(seed),
                "collapsed": seed in cell["collapsed"],
            }
            lines.append(cell | _get_swept_values(document, cell) | measured | software)
    fields = ["row", *document["sweep"], "column", "metric", "seed", "value", "n", audit_name, "collapsed", "oracle"]
    return _format_csv([*fields, "outdated", *_TERM_FIELDS, *software], lines)


def _get_audit_column(document: Json) -> str:
    attacks = {cell["audit"]["attack"] for cell in document["cells"] if "audit" in cell} or {"apgd"}
    return attacks.pop() if len(attacks) == 1 else "audit"


def _get_swept_values(document: Json, cell: Json) -> Json:
    """The value is empty for a key that has no effect on the cell's row."""
    values = {key: "null" if value is None else value for key, value in cell["sweep"].items()}
    return dict.fromkeys(document["sweep"]) | values


def _describe_software(document: Json) -> Json:
    return {name: " ".join(document["provenance"][f"{name}s"]) or document[name] for name in ("version", "commit")}


def _format_csv(fields: list[str], lines: list[Json]) -> str:
    rows = [fields, *([line[name] for name in fields] for line in lines)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(escape_csv_formula, row) for row in rows)
    return text.getvalue()
