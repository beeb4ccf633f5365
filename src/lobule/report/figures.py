"""Figures in one style, made without pyplot's global state."""

import io
import warnings
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text


def new_figure(columns: int = 1, rows: int = 1) -> tuple[Figure, Any]:
    """A figure and its axes, squeezed as `subplots` does."""
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    axes = figure.subplots(rows, columns)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def figure_svg(figure: Figure) -> bytes:
    """Text stays text, which can be edited, and which the viewer draws in any alphabet."""
    _take_text_literally(figure)
    drawn = io.BytesIO()
    with rc_context({"svg.hashsalt": "lobule", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()


def _take_text_literally(figure: Figure) -> None:
    """Matplotlib would read a name between two `$` as mathematics. Only a logarithmic axis's ticks are that."""
    powers = {
        text
        for axes in figure.axes
        for axis in (axes.xaxis, axes.yaxis)
        if axis.get_scale() != "linear"
        for text in axis.findobj(Text)
        if text is not axis.label
    }
    for text in set(figure.findobj(Text)) - powers:
        text.set_parse_math(False)
