"""Draw a plot under its title, save it as PNG and PDF, and read back the data that it shows."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from reproduce.figures.style import STYLE, add_shared_legend
from reproduce.tables import notes
from reproduce.tables.terms import Json
from robustcore.runtime.files import atomic_write

_TITLE_CHARACTERS_PER_INCH = 12


def save_plot(plot: Callable[[Figure], None], document: Json, stem: Path, has_title: bool) -> list[Json]:
    """Write STEM.png and STEM.pdf, and return the plotted data. The files' metadata always holds title and terms."""
    terms = [notes.summarize_terms(document)] if document["protocols"] else []
    terms += [*notes.describe_departures(document), f"Made with {notes.describe_version(document)}."]
    metadata = {"Title": document["title"], "Subject": " ".join(terms)}
    with rc_context(STYLE):
        figure = Figure(layout="constrained")
        plot(figure)
        add_shared_legend(figure)
        if has_title:
            width = round(_TITLE_CHARACTERS_PER_INCH * figure.get_figwidth())
            lines = [line for text in metadata.values() for line in textwrap.wrap(text, width, break_on_hyphens=False)]
            figure.suptitle("\n".join(lines), fontsize=9.5)
            figure.set_figheight(figure.get_figheight() + 0.17 * len(lines))
        # Omit the creation date, so that equal figures give identical files.
        for file_format, extra_metadata in {"png": {}, "pdf": {"CreationDate": None}}.items():
            with atomic_write(stem.with_suffix(f".{file_format}")) as temporary_path:
                figure.savefig(temporary_path, format=file_format, dpi=130, metadata=metadata | extra_metadata)
    return [_read_panel(axes) for axes in figure.axes]


def _read_panel(axes: Axes) -> Json:
    """Return the labels of a panel, and the points of its lines, scatter plots and bars."""
    series: list[tuple[Any, ...]] = [(line.get_label(), *line.get_data()) for line in axes.lines]
    for points in axes.collections:
        if isinstance(points, PathCollection):
            series.append((points.get_label(), *np.transpose(points.get_offsets())))
    for bars in axes.containers:
        if isinstance(bars, BarContainer):
            series.append((bars.get_label(), [text.get_text() for text in axes.get_xticklabels()], bars.datavalues))
    return {
        "title": axes.get_title(),
        "x_label": axes.get_xlabel(),
        "y_label": axes.get_ylabel(),
        "series": [
            {"label": label.lstrip("_"), "x": np.asarray(x).tolist(), "y": np.asarray(y).tolist()}
            for label, x, y in series
        ],
    }
