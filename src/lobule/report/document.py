"""A page of sections, whose tables and figures are also written as CSV and SVG."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.files import written_aside
from lobule.report.figures import figure_svg
from lobule.report.page import data_url, picture_url, write_page
from lobule.tables import write_table

MOST_ROWS_SHOWN, MOST_COLUMNS_SHOWN = 200, 24
SMALL_PICTURE = 200
FIGURES, TABLES = "figures", "tables"


@dataclass
class Section:
    """The keys of `tables` and `figures` are their files' stems. A blank line in `text` starts a paragraph."""

    title: str
    text: str = ""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    pictures: list[tuple[str, np.ndarray]] = field(default_factory=list)
    shown: dict[str, pd.DataFrame] = field(default_factory=dict)
    """What the page shows in place of the table with the same key, whose file keeps the plain numbers."""
    code: str = ""
    folded: bool = False
    """For specialists: only the title shows until it is clicked."""


def write_document(
    out: Path,
    title: str,
    synthetic: bool,
    summary: str,
    sections: Sequence[Section],
    warnings: Sequence[str] = (),
) -> None:
    shown = [_written(out, section) for section in sections]
    write_page(
        out / "report.html",
        "document.html",
        title=title,
        synthetic=synthetic,
        summary=summary,
        sections=shown,
        warnings=warnings,
    )


def _written(out: Path, section: Section) -> dict[str, Any]:
    for name, table in section.tables.items():
        write_table(out / f"{name}.csv", table)
    figures = {name: figure_svg(figure) for name, figure in section.figures.items()}
    for name, svg in figures.items():
        with written_aside(out / FIGURES / f"{name}.svg") as aside:
            aside.write_bytes(svg)
    return vars(section) | {
        "tables": [_excerpt(name, table) for name, table in (section.tables | section.shown).items()],
        "figures": {name: data_url(svg, "svg+xml") for name, svg in figures.items()},
        "pictures": [(caption, picture_url(pixels)) for caption, pixels in section.pictures],
        "picture_rem": _picture_rem([pixels for _, pixels in section.pictures]),
    }


def _picture_rem(pictures: list[np.ndarray]) -> int:
    """How wide a picture is at least: tiles go six to a row, pairs side by side two, and the rest three."""
    if all(pixels.shape[1] < SMALL_PICTURE for pixels in pictures):
        return 10
    return 30 if all(pixels.shape[1] >= 2 * pixels.shape[0] for pixels in pictures) else 20


def _excerpt(name: str, table: pd.DataFrame) -> dict[str, Any]:
    part = table.iloc[:MOST_ROWS_SHOWN, :MOST_COLUMNS_SHOWN]
    rows = [list(map(cell_text, row)) for row in part.itertuples(index=False)]
    return {"name": name, "columns": list(part.columns), "rows": rows, "whole": part.shape == table.shape}


def cell_text(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return str(value)
