"""A table as a page shows it: with words for headers, intervals beside their values, and no wider than the page."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lobule.report.glossary import METRICS

MOST_ROWS_SHOWN, MOST_COLUMNS_SHOWN, MOST_COLUMNS_REPEATED = 200, 24, 2
# In widths of a digit, of which the NARROW signs take half and capitals half as much again.
PAGE_WIDTH, COLUMN_GAP, NARROW = 124, 2, " .,:;()-fijlrt"
# A cell with this many characters wraps, and keeps at least the second width.
LONGEST_UNBROKEN, NARROWEST_WRAPPED = 32, 20

HEADERS = {
    "patient_id": "Patient",
    "slide_id": "Slide",
    "object_id": "Object",
    "n": "Number",
    "p": "p",
    "q": "q (corrected p)",
    "p_holm": "Corrected p",
    "mpp": "Pixel size (µm)",
}
WORDS = {word.lower(): word for word in ("AUC", "DCIS", "F1", "ICC", "SD", "TDLU", "TDLUs", "Dice")}
UNITS = {"per_mm2": "per mm²", "um": "(µm)", "um2": "(µm²)", "mm": "(mm)", "mm2": "(mm²)", "px": "(pixels)"}


class Column(NamedTuple):
    """A column of a page's table. `name` is its name in the CSV file."""

    name: str
    header: str
    cells: list[str]

    @property
    def width(self) -> float:
        """With the header and the long cells wrapped."""
        return max(map(_width, [*self.cells, *self.header.split()])) + COLUMN_GAP


def _width(text: str) -> float:
    if len(text) >= LONGEST_UNBROKEN:
        return NARROWEST_WRAPPED
    return sum(0.5 if sign in NARROW else 1.5 if sign.isupper() or sign in "mw" else 1 for sign in text)


def header_of(name: str) -> str:
    """A column's name in words: `area_um2` is "Area (µm²)". Anything but a lower-case identifier stays as it is."""
    if name in HEADERS:
        return HEADERS[name]
    if name in METRICS:
        return METRICS[name].title
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        return name
    name = re.sub(f"_({'|'.join(UNITS)})(?=_|$)", lambda unit: f"_{UNITS[unit[1]]}", name)
    text = " ".join(WORDS.get(word, word) for word in name.split("_") if word)
    return text if text.startswith(("p ", "q ")) else text[0].upper() + text[1:]


def cell_text(value: Any) -> str:
    """A value as a page's table shows it."""
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return str(value)


def page_table(table: pd.DataFrame, headers: Mapping[str, str]) -> list[list[Column]]:
    """The table's first rows and columns, in as many parts as it takes to fit the page's width.

    Each part repeats the leading columns of text, which say what a row is about.
    """
    table = table.iloc[:MOST_ROWS_SHOWN, :MOST_COLUMNS_SHOWN].dropna(axis="columns", how="all")
    columns = _columns(table, headers)
    is_text = [not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes[:MOST_COLUMNS_REPEATED]]
    repeated = max(1, [*is_text, False].index(False))
    parts = [columns[:repeated]] if columns else []
    for column in columns[repeated:]:
        if sum(each.width for each in [*parts[-1], column]) > PAGE_WIDTH:
            parts.append(columns[:repeated])
        parts[-1].append(column)
    return parts


def _columns(table: pd.DataFrame, headers: Mapping[str, str]) -> list[Column]:
    columns, place = [], 0
    while place < table.shape[1]:
        name, three = str(table.columns[place]), table.iloc[:, place : place + 3]
        header = headers.get(name, header_of(name))
        if _is_interval(three):
            cells = [_interval_text(*row) for row in three.to_numpy().tolist()]
            header, place = f"{header} (95% interval)", place + 3
        else:
            cells, place = list(map(cell_text, table.iloc[:, place])), place + 1
        columns.append(Column(name, header, cells))
    return columns


def _is_interval(three: pd.DataFrame) -> bool:
    """Whether these columns are a value and its limits. Grades are also called `low` and `high`."""
    endings = [str(name).rpartition("_")[2] for name in three.columns[1:]]
    if endings != ["low", "high"] or not all(map(pd.api.types.is_float_dtype, three.dtypes)):
        return False
    value, low, high = three.to_numpy(float, na_value=np.nan).T
    return not np.any((value < low) | (value > high))


def _interval_text(value: float, low: float, high: float) -> str:
    if pd.isna(low):
        return cell_text(value)
    upper = "or more" if pd.isna(high) else f"to {cell_text(high)}"
    return f"{cell_text(value)} ({cell_text(low)} {upper})".lstrip()
