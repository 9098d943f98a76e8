"""Lay out a table's JSON as the grid of plain text that every output format shows. Reads formats 1 to 4."""

from dataclasses import dataclass

from reproduce.experiment import format_variant
from reproduce.tables.terms import Json
from robustcore.errors import format_count

GAP, OUTDATED = "!", "*"
AUDIT_NAMES = {"apgd": "APGD", "autoattack": "AutoAttack"}


@dataclass(frozen=True)
class Grid:
    header: list[str]
    rows: list[list[list[str]]]  # Each cell is a list of lines. The first cell of a row holds its name.

    def split_columns(self, column_count: int) -> list["Grid"]:
        """Return narrower grids, each with the row names and at most `column_count` other columns."""
        return [
            Grid(
                [self.header[0], *self.header[start : start + column_count]],
                [[row[0], *row[start : start + column_count]] for row in self.rows],
            )
            for start in range(1, len(self.header), column_count)
        ]


def format_row_label(name: str, variant: Json) -> str:
    return f"{name} ({format_variant(variant)})" if variant else name


def get_row_label(cell: Json) -> str:
    """Return the row's id with its swept values, which is unique in its table."""
    return format_row_label(cell["row"], cell.get("sweep", {}))


def get_display_name(document: Json, cell: Json) -> str:
    name = document["rows"][cell["row"]]["display_name"] if "rows" in document else cell["row"]
    variant = {key.removeprefix(f"{cell['row']}."): value for key, value in cell.get("sweep", {}).items()}
    return ", ".join(filter(None, [name, format_variant(variant)]))


def count_digits(cell: Json) -> int:
    """Return the number of decimal places with which the cell is shown."""
    return 2 if cell["metric"] == "threshold" else 1


def build_grid(document: Json) -> Grid:
    cells = document["cells"]
    has_several_metrics = len({(get_row_label(cell), cell["column"]) for cell in cells}) < len(cells)
    shows_seed_count = document.get("stored") or not document.get("finished", True)
    rows: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for cell in cells:
        name = get_row_label(cell) + " (oracle)" * cell["oracle"] + " (not in the paper)" * cell["extra"]
        label = (name, "departs from protocol") if get_row_label(cell) in document.get("departures", {}) else (name,)
        column = f"{cell['column']} {cell['metric']}" if has_several_metrics else cell["column"]
        rows.setdefault(label, {})[column] = _format_cell(cell, shows_seed_count)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    return Grid(
        ["Row", *columns],
        [[list(label), *(row.get(column, [""]) for column in columns)] for label, row in rows.items()],
    )


def _format_cell(cell: Json, shows_seed_count: bool) -> list[str]:
    digits, lines = count_digits(cell), ["-"]
    if cell.get("mean") is not None:
        lines = [format_statistics(cell, digits) + OUTDATED * cell["outdated"]]
    if shows_seed_count or 0 < len(cell.get("values", [])) < len(cell["seeds"]):
        lines.append(f"{len(cell['values'])} of {format_count(len(cell['seeds']), 'seed')}")
    if seeds := cell.get("collapsed"):
        lines.append(f"seed {', '.join(map(str, seeds))}: collapsed")
    if cell["published"] is not None:
        lines.append(f"paper {cell['published']:.{digits}f}" + (f": {cell['verdict']}" if cell.get("verdict") else ""))
    if (audit := cell.get("audit")) and audit["mean"] is not None:
        name = AUDIT_NAMES[audit["attack"]]
        lines.append(f"{name} {audit['mean']:.1f}{_format_interval(audit)}" + f" {GAP}" * audit["gap"])
    return lines


def format_statistics(statistics: Json, digits: int = 1) -> str:
    spread = f" ± {statistics['std']:.{digits}f}" if len(statistics["values"]) > 1 else ""
    return f"{statistics['mean']:.{digits}f}{spread}{_format_interval(statistics)}"


def _format_interval(statistics: Json) -> str:
    return " [{:.1f}, {:.1f}]".format(*statistics["interval"]) if statistics["interval"] else ""
