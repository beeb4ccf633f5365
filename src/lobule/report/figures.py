"""Figures in one style, made without pyplot's global state."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


def new_figure(columns: int = 1, rows: int = 1) -> tuple[Figure, Any]:
    """A figure and its axes, squeezed as `subplots` does."""
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    axes = figure.subplots(rows, columns)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def figure_svg(figure: Figure) -> bytes:
    drawn = io.BytesIO()
    with rc_context({"svg.hashsalt": "lobule"}):
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()
