"""The overview of a comparison: for each task, its rows by robustness, as a grid and as a plot."""

import io
from dataclasses import dataclass

from matplotlib import rc_context
from matplotlib.figure import Figure

from reproduce.figures.style import BLUE, STYLE, VERMILION, create_panels
from reproduce.jobs.estimate import format_duration
from reproduce.tables.grid import AUDIT_NAMES, GAP, Grid, format_statistics, get_display_name, get_row_label
from reproduce.tables.terms import Json

_MIN_MARKER_AREA, _MAX_MARKER_AREA = 15, 260  # Square points.


@dataclass(frozen=True)
class Overview:
    task: str
    grid: Grid
    png: bytes


def build_overviews(document: Json) -> list[Overview]:
    clean_cells = {(get_row_label(c), c["column"]): c for c in document["cells"] if c["metric"] == "clean"}
    overviews = []
    for task in dict.fromkeys(task for _, task in clean_cells):
        robust_cells = [cell for cell in document["cells"] if (cell["column"], cell["metric"]) == (task, "robust")]
        robust_cells.sort(
            key=lambda cell: (cell["oracle"], cell["eps"], -min(cell["mean"], cell["audit"]["mean"]), -cell["mean"])
        )
        pairs = [(clean_cells[get_row_label(cell), task], cell) for cell in robust_cells]
        overviews.append(Overview(task, _build_grid(document, pairs), _draw_plot(pairs)))
    return overviews


def _build_grid(document: Json, pairs: list[tuple[Json, Json]]) -> Grid:
    rows = []
    for rank, (clean, robust) in enumerate(pairs, start=1):
        name = [f"{rank}. {get_display_name(document, robust)}" + " (oracle)" * robust["oracle"]]
        name += ["departs from protocol"] * (get_row_label(robust) in document["departures"])
        name += ["collapsed"] * bool(robust["collapsed"])
        audit, seconds = robust["audit"], robust.get("training_seconds")
        accuracies = [
            format_statistics(clean),
            format_statistics(robust),
            format_statistics(audit) + f" {GAP}" * audit["gap"],
        ]
        rows.append([name, *([text] for text in accuracies), ["-" if seconds is None else format_duration(seconds)]])
    attacks = " or ".join(dict.fromkeys(robust["attack"].upper() for _, robust in pairs))
    return Grid(["Method", "Clean", attacks, AUDIT_NAMES[pairs[0][1]["audit"]["attack"]], "Training"], rows)


def _draw_plot(pairs: list[tuple[Json, Json]]) -> bytes:
    max_seconds = max(robust.get("training_seconds") or 1 for _, robust in pairs)
    with rc_context(STYLE):
        figure = Figure(layout="constrained")
        axes = create_panels(figure, 1, 1)[0, 0]
        figure.set_size_inches(4.6, 4)
        for rank, (clean, robust) in enumerate(pairs, start=1):
            x, y, colour = clean["mean"], robust["mean"], "gray" if robust["oracle"] else BLUE
            area = max(_MIN_MARKER_AREA, _MAX_MARKER_AREA * (robust.get("training_seconds") or 0) / max_seconds)
            axes.hlines(y, *clean["interval"], color=colour, linewidth=0.8)
            axes.vlines(x, *robust["interval"], color=colour, linewidth=0.8)
            axes.scatter(x, y, area, color=colour, alpha=0.5, linewidths=0)
            axes.annotate(str(rank), (x, y), xytext=(6, 6), textcoords="offset points")
            if robust["audit"]["mean"] < y:
                axes.plot([x, x], [y, robust["audit"]["mean"]], ":v", markevery=[1], color=VERMILION, markersize=5)
        axes.set(xlabel="Clean accuracy (%)", ylabel="Robust accuracy (%)")
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return buffer.getvalue()
