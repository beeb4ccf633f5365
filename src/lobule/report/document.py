"""A page of sections, whose tables and figures are also written as CSV and SVG."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.text import Text

from lobule.files import atomic_write
from lobule.report.page import data_url, picture_url, write_page
from lobule.report.tables import LONGEST_UNBROKEN, MOST_COLUMNS_SHOWN, MOST_ROWS_SHOWN, page_table
from lobule.tables import write_table

# Figures in one style, made without pyplot's global state.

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
    """A figure as SVG. Text stays text, which can be edited, and which the viewer draws in any alphabet."""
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


SMALL_PICTURE = 200
FIGURES, TABLES = "figures", "tables"


@dataclass
class Section:
    """A titled part of a page.

    The keys of `tables` and `figures` are their files' stems. A blank line in `text` starts a paragraph.
    """

    title: str
    text: str = ""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    pictures: list[tuple[str, np.ndarray]] = field(default_factory=list)
    shown: dict[str, pd.DataFrame] = field(default_factory=dict)
    """What the page shows in place of the table with the same key, whose file keeps the plain numbers.

    An empty table here keeps that one off the page.
    """
    code: str = ""
    folded: bool = False
    """For specialists: only the title shows until it is clicked."""
    headers: dict[str, str] = field(default_factory=dict)
    """The page's words for columns whose names don't explain themselves, such as `{"rho": "Spearman's rho"}`."""


def write_document(
    out: Path,
    title: str,
    synthetic: bool,
    summary: str,
    sections: Sequence[Section],
    warnings: Sequence[str] = (),
) -> None:
    """Write report.html into `out`, with each table beside it as CSV and each figure as SVG.

    Args:
        summary: Its first paragraph is the finding, in one plain sentence, and opens the page in large type.
    """
    finding, _, summary = summary.partition("\n\n")
    shown = [_written(out, section) for section in sections]
    write_page(
        out / "report.html",
        "document.html",
        title=title,
        synthetic=synthetic,
        finding=finding,
        summary=summary,
        sections=shown,
        warnings=warnings,
        longest_unbroken=LONGEST_UNBROKEN,
    )


def _written(out: Path, section: Section) -> dict[str, Any]:
    for name, table in section.tables.items():
        write_table(out / f"{name}.csv", table)
    figures = {name: figure_svg(figure) for name, figure in section.figures.items()}
    for name, svg in figures.items():
        with atomic_write(out / FIGURES / f"{name}.svg") as aside:
            aside.write_bytes(svg)
    shown = {name: table for name, table in (section.tables | section.shown).items() if not table.empty}
    return vars(section) | {
        "tables": [
            {"parts": page_table(table, section.headers), "source": _source(name, table)}
            for name, table in shown.items()
        ],
        "figures": {name: data_url(svg, "svg+xml") for name, svg in figures.items()},
        "pictures": [(caption, picture_url(pixels)) for caption, pixels in section.pictures],
        "picture_rem": _picture_rem([pixels for _, pixels in section.pictures]),
    }


def _picture_rem(pictures: list[np.ndarray]) -> int:
    """How wide a picture is at least: tiles go six to a row, pairs side by side two, and the rest three."""
    if all(pixels.shape[1] < SMALL_PICTURE for pixels in pictures):
        return 10
    return 30 if all(pixels.shape[1] >= 2 * pixels.shape[0] for pixels in pictures) else 20


def _source(name: str, table: pd.DataFrame) -> str:
    """The table's file, and how much of it the page leaves out."""
    limits = zip((MOST_ROWS_SHOWN, MOST_COLUMNS_SHOWN), table.shape, ("rows", "columns"), strict=True)
    cuts = [f"the first {most} of {size:,} {unit}" for most, size, unit in limits if size > most]
    return f"{name}.csv: {' and '.join(cuts)}" if cuts else f"{name}.csv"
