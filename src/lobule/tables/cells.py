"""What a cell holds: nothing, a number as people type it, or text that must never run as a formula."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lobule.files import atomic_write

_NOT_KNOWN = ("available", "applicable", "evaluated", "reported", "recorded", "allowed to collect")
_MISSING = (
    *("", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "[unknown]"),
    *(form.format(word) for word in _NOT_KNOWN for form in ("not {}", "[not {}]")),
)
# Among words these can be answers: a receptor status of "-", a treatment of "none".
_MISSING_AMONG_NUMBERS = ("none", "unknown", "missing", "nd", "n.d.", "-", "--", "\u2013", "\u2014", "?", ".")
SPREADSHEET_ERROR = r"#(n/a|[a-z/0]+[!?])"  # as a failed formula shows, in lower case
_BRACKETED_NOTE = r"\[[a-z][a-z ]+\]"

_EXPONENT = r"([eE][-+]?[0-9]+)?"
PLAIN_NUMBER = rf"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}"
_LEADING_GROUP = r"[-+]?[1-9][0-9]{0,2}"
_SPACED_THOUSANDS = _LEADING_GROUP + "([ \u00a0\u202f'\u2019][0-9]{3})+([.,][0-9]+)?"

AMBIGUOUS = "has a mark that could be a decimal or a thousands separator"

# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = r"'*\s*[-=+@][\s\S]"


def is_missing(cells: pd.Series, *, among_numbers: bool = False) -> pd.Series:
    """Which cells of a column are blank, or say NA in one of its usual spellings.

    Those include the GDC's `--`, and TCGA's notes in brackets, such as `[Discrepancy]`.
    """
    cells = cells.str.lower()
    missing = cells.isin(_MISSING + _MISSING_AMONG_NUMBERS if among_numbers else _MISSING)
    if not cells.isin(("+", "++")).any():  # beside these, -- is a staining score
        missing |= cells == "--"
    notes = cells.str.fullmatch(_BRACKETED_NOTE)
    # If nothing else is in the column, brackets are just how its values are written.
    return missing if (missing | notes).all() and not among_numbers else missing | notes


def is_nameless(cells: pd.Series) -> pd.Series:
    """Which cells cannot be identifiers: blanks, errors such as #REF!, a summary row's caption, a code fence."""
    return cells.str.fullmatch(
        rf"(`{{3}}\w*|{SPREADSHEET_ERROR}|((grand |sub)?totals?|sum|mean|median|average):?)?", case=False
    )


# Numbers as people type them.


def parse_numbers(
    frame: pd.DataFrame, column: str, separator: str = ","
) -> tuple[NDArray[np.float64], dict[int, str]]:
    """A text column's values, and what is wrong in each row that has none but is not missing.

    `separator` is the one between the file's cells.
    """
    written = frame[column]
    cells, ambiguous = written, pd.Series(False, index=written.index)
    if not written.str.fullmatch(PLAIN_NUMBER).all():
        cells = _without_spaced_thousands(written.str.replace("\u2212", "-"))
    if cells.str.contains("[.,]").any():
        cells, ambiguous = _with_decimal_points(cells, frame, separator)
    readable = cells.str.fullmatch(PLAIN_NUMBER) & ~ambiguous
    values = cells.where(readable).astype("float64[pyarrow]").to_numpy(np.float64, copy=True, na_value=np.nan)
    values[np.isinf(values)] = np.nan
    unread = written[np.isnan(values)]
    unread = unread[~is_missing(unread, among_numbers=True)]
    return values, {
        row: f"{cell!r} {AMBIGUOUS}. Write it without thousands separators, or with one more decimal."
        if is_ambiguous
        else f"{cell!r} is not a number. Write a number without a unit, or leave the cell blank."
        for row, cell, is_ambiguous in zip(
            unread.index.tolist(), unread.tolist(), ambiguous.loc[unread.index].tolist(), strict=True
        )
    }


def _without_spaced_thousands(cells: pd.Series) -> pd.Series:
    spaced = cells.str.fullmatch(_SPACED_THOUSANDS)
    return cells.mask(spaced, cells[spaced].str.replace(r"[^-+.,0-9]", "", regex=True))


def _with_decimal_points(
    cells: pd.Series, frame: pd.DataFrame, separator: str
) -> tuple[pd.Series, pd.Series]:
    """Rewrite with decimal points only, and flag each 1,234 or 1.234 that the other cells don't settle."""
    unsure_point, sure_point = _uses(cells, ".", ",")
    if not cells.str.contains(",", regex=False).any() and sure_point.any():
        return cells, pd.Series(False, index=cells.index)
    unsure_comma, sure_comma = _uses(cells, ",", ".")
    commas_are_decimal = sure_comma.any() and not sure_point.any()
    points_are_doubtful = unsure_point.any() and _points_may_be_thousands(cells, frame, separator)
    for thousands, sure in ((",", sure_point), (".", sure_comma)):
        grouped = sure | cells.str.fullmatch(rf"{_LEADING_GROUP}([{thousands}][0-9]{{3}}){{2,}}")
        cells = cells.mask(grouped, cells.str.replace(thousands, "", regex=False))
    ambiguous = (unsure_comma & (not commas_are_decimal)) | (unsure_point & points_are_doubtful)
    return cells.str.replace(",", ".", regex=False), ambiguous


def _points_may_be_thousands(cells: pd.Series, frame: pd.DataFrame, separator: str) -> bool:
    """Whether the table gives reason to think that 1.250 is twelve hundred and fifty."""
    if any(_uses(frame[name], ",", ".")[1].any() for name in frame):
        return True
    if separator == "," or any(_uses(frame[name], ".", ",")[1].any() for name in frame):
        return False
    # Whatever writes the decimal 1.25 as 1.250 would write 980 as 980.000.
    beside_whole_numbers = cells.str.fullmatch(_LEADING_GROUP).any() and cells.str.contains(r"\.\d\d0$").any()
    return separator == ";" or bool(beside_whole_numbers)


def _uses(cells: pd.Series, mark: str, other: str) -> tuple[pd.Series, pd.Series]:
    """The cells in which `mark` could be either separator, and those in which it must be the decimal one."""
    unsure = cells.str.fullmatch(rf"{_LEADING_GROUP}[{mark}][0-9]{{3}}")
    whole_part = rf"([-+]?[0-9]*|{_LEADING_GROUP}([{other}][0-9]{{3}})+)"
    return unsure, cells.str.fullmatch(rf"{whole_part}[{mark}][0-9]+{_EXPONENT}") & ~unsure


# CSV files in which nobody's text runs as a formula.


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write the columns, without the index, as UTF-8 CSV."""
    with atomic_write(path) as aside:
        aside.write_bytes(table_text(frame).encode())


def table_text(frame: pd.DataFrame) -> str:
    """The CSV text that `write_table` writes. Cells that could run as formulas get an apostrophe in front."""
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, _protected(frame.iloc[:, position]).array)
    safe.columns = pd.Index(_protected(pd.Series(frame.columns)))
    return safe.to_csv(index=False, lineterminator="\n")


def _protected(values: pd.Series) -> pd.Series:
    cells = values.astype("str").fillna("").str.replace(r"\r\n?", "\n", regex=True)
    if not (formulas := cells.str.match(_FORMULA)).any():
        return cells
    return cells.mask(formulas & ~cells.str.fullmatch(PLAIN_NUMBER), "'" + cells)


def unprotected(cells: pd.Series) -> pd.Series:
    """Take off the apostrophe that `write_table` puts before a would-be formula."""
    if not cells.str.startswith("'").any():
        return cells
    return cells.mask(cells.str.match("'" + _FORMULA), cells.str.slice(1).str.strip())
