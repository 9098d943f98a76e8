"""Plot the table of a sweep: accuracy against the first swept key, with a panel for each column and metric."""

import math
from collections import defaultdict
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reproduce.experiment import format_setting
from reproduce.figures.style import create_panels, get_series_style
from reproduce.tables.grid import AUDIT_NAMES, get_display_name
from reproduce.tables.terms import Json

_MAX_PANEL_COLUMNS = 4


def plot_sweep(figure: Figure, document: Json) -> None:
    key, values = next(iter(document["sweep"].items()))
    # By column and metric, then by row and its values of the other keys.
    panels: dict[tuple[str, str], dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
    for cell in document["cells"]:
        other_values = {name: value for name, value in cell["sweep"].items() if name != key}
        name = get_display_name(document, cell | {"sweep": other_values}) + " (oracle)" * cell["oracle"]
        panels[cell["column"], cell["metric"]][name].append(cell)
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    grid = create_panels(figure, math.ceil(len(panels) / _MAX_PANEL_COLUMNS), min(len(panels), _MAX_PANEL_COLUMNS))
    for axes, ((column, metric), lines) in zip(grid.flat, panels.items(), strict=False):
        ticks = [format_setting(value) for value in values]
        axes.xaxis.update_units(ticks)
        for name, cells in lines.items():
            # A row that the key does not affect has one cell, which is drawn as a horizontal line.
            is_swept, style = key in cells[0]["sweep"], get_series_style(names.index(name))
            points = list(zip(ticks, cells if is_swept else cells * len(ticks), strict=True))
            _plot_row(axes, name, points, style | ({} if is_swept else {"marker": "", "linestyle": "--"}))
        attacks = dict.fromkeys(cell["attack"] or metric for cells in lines.values() for cell in cells)
        unit = "Threshold" if metric == "threshold" else "Percent" + " (mean ± std)" * (len(document["seeds"]) > 1)
        axes.set(
            title=f"{column}: {', '.join(attacks)}",
            xlabel=key,
            ylabel=unit,
        )
    for axes in grid.flat[len(panels) :]:
        axes.remove()


def _plot_row(axes: Axes, name: str, points: list[tuple[str, Json]], style: dict[str, Any]) -> None:
    """Plot the finished cells of a row with their spread, and its audit if that is lower anywhere."""
    points = [(tick, cell) for tick, cell in points if cell["mean"] is not None]
    ticks, means = [tick for tick, _ in points], [cell["mean"] for _, cell in points]
    axes.plot(ticks, means, label=name, **style)
    if spreads := [
        (tick, cell["mean"] - cell["std"], cell["mean"] + cell["std"]) for tick, cell in points if cell["std"]
    ]:
        if style["marker"]:
            axes.vlines(*zip(*spreads, strict=True), color=style["color"], linewidth=1)
        else:
            axes.fill_between(*zip(*spreads, strict=True), color=style["color"], alpha=0.1, linewidth=0)
    audits = {tick: cell["audit"] for tick, cell in points if cell.get("audit", {}).get("mean") is not None}
    if lower := [audit for audit in audits.values() if audit["lower"]]:
        label, style = (
            f"{name} under {AUDIT_NAMES[lower[0]['attack']]}",
            style | {"linestyle": ":", "fillstyle": "none"},
        )
        axes.plot(list(audits), [audit["mean"] for audit in audits.values()], label=label, **style)
