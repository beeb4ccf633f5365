"""Figures in one style, made without pyplot's global state."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.text import Text

# Above this many in a figure, dots are stored as pixels, to keep the page small.
MOST_DRAWN_DOTS = 1500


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
    _rasterise_crowds(figure)
    drawn = io.BytesIO()
    with rc_context({"svg.hashsalt": "lobule", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        # Left to `savefig`, laying the figure out would draw it twice.
        if layout := figure.get_layout_engine():
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()


def _rasterise_crowds(figure: Figure) -> None:
    dots: dict[Artist, int] = {}
    for axes in figure.axes:
        dots |= {
            line: np.size(line.get_xdata()) for line in axes.lines if line.get_marker() not in ("", "None")
        }
        dots |= {cloud: np.shape(cloud.get_offsets())[0] for cloud in axes.findobj(PathCollection)}
    if sum(dots.values()) > MOST_DRAWN_DOTS:
        for artist in dots:
            artist.set_rasterized(True)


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
