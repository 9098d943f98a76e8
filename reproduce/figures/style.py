"""Helpers for all figures: panel layout, a colour-blind-safe palette, and t-SNE scatter plots."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, without yellow. Dashes and markers distinguish the classes that share a colour.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREEN = COLOURS[:3]
DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^DvP*X<>"
STYLE: dict[Any, Any] = {"text.parse_math": False, "pdf.fonttype": 42}
_MAX_LEGEND_ENTRIES = 30
_CHARACTERS_PER_INCH = 12


def create_panels(figure: Figure, rows: int, columns: int, height: float = 3.3) -> Any:
    """Return a [rows, columns] array of axes."""
    figure.set_size_inches(max(7, 4.2 * columns), height * rows + 0.3)
    axes = figure.subplots(rows, columns, squeeze=False)
    for each in axes.flat:
        each.spines[["top", "right"]].set_visible(False)
    return axes


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_shared_legend(figure: Figure) -> None:
    """Add one legend below all panels, in rows of equal length."""
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if 0 < len(entries) <= _MAX_LEGEND_ENTRIES:
        max_columns = max(1, _CHARACTERS_PER_INCH * figure.get_figwidth() // (max(map(len, entries)) + 6))
        rows = math.ceil(len(entries) / max_columns)
        columns = math.ceil(len(entries) / rows)
        figure.set_figheight(figure.get_figheight() + 0.2 * (rows - 1))
        figure.legend(
            list(entries.values()),
            list(entries),
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            markerscale=1.4,
        )


def scatter(axes: Axes, group: dict[str, Any], label_index: int | None = None, **style: Any) -> None:
    points, labels = np.array(group["points"]), np.array(group["labels"])
    shown = points if label_index is None else points[labels == label_index]
    style = {"s": 12, "linewidths": 0.6, **style}
    axes.scatter(shown[:, 0], shown[:, 1], **style)
    axes.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")


def scatter_classes(axes: Axes, projection: dict[str, Any], group: str) -> None:
    for label, name in enumerate(projection["classes"]):
        scatter(axes, projection["groups"][group], label, label=name, **get_series_style(label))
