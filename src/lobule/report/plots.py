"""What the plots of a task's scores share."""

from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from lobule.report.figures import new_figure

SIZE = (3.7, 3.5)
MOST_CLASSES_NAMED = 10


class Plot(NamedTuple):
    name: str
    explanation: str
    figure: Figure
    table: pd.DataFrame


def new_plot(**labels: Any) -> tuple[Figure, Any]:
    """Three fit side by side."""
    figure, axes = new_figure()
    figure.set_size_inches(SIZE)
    axes.set(**labels)
    return figure, axes


def class_curves(
    table: pd.DataFrame, x: str, y: str, diagonal: bool, marker: str = "", **labels: Any
) -> Figure:
    """A curve for each `class`, in the unit square."""
    figure, axes = new_plot(xlim=(0, 1), ylim=(0, 1), **labels)
    lines = {
        name: axes.plot(rows[x], rows[y], clip_on=False, marker=marker)[0]
        for name, rows in table.groupby("class", sort=False)
    }
    if len(lines) <= MOST_CLASSES_NAMED:
        axes.legend(lines.values(), lines.keys(), frameon=False, fontsize="small").set_in_layout(False)
    if diagonal:
        axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    return figure
