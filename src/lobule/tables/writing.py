"""CSV files in which nobody's text runs as a formula."""

from pathlib import Path

import pandas as pd

from lobule.files import written_aside
from lobule.tables.numbers import PLAIN_NUMBER

# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = r"'*\s*[-=+@][\s\S]"


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write the columns, without the index, as UTF-8 CSV."""
    with written_aside(path) as aside:
        aside.write_bytes(table_text(frame).encode())


def table_text(frame: pd.DataFrame) -> str:
    """What `write_table` would write."""
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, _protected(frame.iloc[:, position]).array)
    safe.columns = pd.Index(_protected(pd.Series(frame.columns)))
    return safe.to_csv(index=False, lineterminator="\n")


def _protected(values: pd.Series) -> pd.Series:
    cells = values.astype("str").fillna("").str.replace(r"\r\n?", "\n", regex=True)
    return cells.mask(cells.str.match(_FORMULA) & ~cells.str.fullmatch(PLAIN_NUMBER), "'" + cells)


def unprotected(cells: pd.Series) -> pd.Series:
    """Take off the apostrophe that `write_table` puts before a would-be formula."""
    if not cells.str.startswith("'").any():
        return cells
    return cells.mask(cells.str.match("'" + _FORMULA), cells.str.slice(1).str.strip())
