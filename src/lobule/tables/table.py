"""Any table file, as clean text with the row numbers that its author sees."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lobule.errors import UserError, listed
from lobule.tables.cells import AMBIGUOUS, is_missing, is_nameless, parse_numbers, unprotected
from lobule.tables.sheets import (
    MOST_COLUMNS,
    ROWS_SEARCHED,
    Expected,
    Row,
    column_name,
    delimited_rows,
    extra_header_rows,
    is_data,
)

MOST_BYTES = 2**29
MOST_CELLS = 100_000_000

_ROWS_AT_ONCE = 500
# Pasting from the web and from mail brings no-break and zero-width spaces and direction marks.
_BLANKS = " \t\r\n\v\f\u00a0\u2007\u2009\u200b\u200e\u200f\u202a\u202c\u202f\u3000\ufeff"


@dataclass(frozen=True, eq=False)
class Table:
    """A CSV file or sheet that has been read, with every cell as text. See `read_table`."""

    path: Path
    frame: pd.DataFrame
    """All text, with blanks as "". The index is the row number in a spreadsheet."""
    headers: Mapping[str, str]
    """Each column's name in `frame`, and how the file spells it."""
    separator: str = ","
    """Between the cells of a text file. Semicolons are a sign that commas, not points, mark decimals."""

    def column(self, spelling: str) -> str:
        """The name in `frame` of a column that the user named, in their spelling or ours."""
        wanted = column_name(spelling)
        for name in (wanted, *self.headers):
            if name in self.headers and wanted in (name, column_name(self.headers[name])):
                return name
        raise UserError(
            f"{self.path} has no column {spelling!r}. Choose from: {listed(self.headers.values(), most=30)}."
        )

    def identifiers(self, column: str, rows: pd.Index | None = None) -> pd.Series:
        """A column of ids, or some `rows` of it. Blank cells and captions such as `Total` are refused."""
        name = self.column(column)
        cells = self.frame[name] if rows is None else self.frame[name].loc[rows]
        wrong = cells[is_nameless(cells)]
        if not wrong.empty:
            raise UserError(
                f"{self.path}, row {listed(wrong.index.unique())}: {self.headers[name]} is "
                f"{wrong.iloc[0] or 'blank'}. Fill in an identifier, or delete the row."
            )
        return cells

    def is_numeric(self, column: str) -> bool:
        """Whether a column holds numbers and nothing else. Codes such as 007 are not numbers."""
        name = self.column(column)
        cells = self.frame[name]
        if is_missing(cells, among_numbers=True).all() or cells.str.fullmatch("0[0-9]+").any():
            return False
        return all(
            AMBIGUOUS in problem for problem in parse_numbers(self.frame, name, self.separator)[1].values()
        )

    def numbers(self, column: str) -> NDArray[np.float64]:
        """A column as floats, with NaN where it is blank or says NA."""
        name = self.column(column)
        values, problems = parse_numbers(self.frame, name, self.separator)
        if problems:
            (row, problem), *others = problems.items()
            also = f" See also row {listed(row for row, _ in others)}." if others else ""
            raise UserError(f"{self.path}, row {row}, column {self.headers[name]}: {problem}{also}")
        return values


def read_table(
    path: Path | str,
    required: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    headless: bool = False,
    one_of: Sequence[str] = (),
) -> Table:
    """Read a CSV, TSV or xlsx file, as people save them. Headers become lower_snake names.

    Args:
        required: The columns that the table must have.
        aliases: Other spellings of columns. A column that is spelt as one of a name's aliases gets that name.
        headless: Whether a table of nothing but numbers may lack a header. Its columns are then `column_1` and so
            on.
        one_of: Headers of which any marks the header row and the sheet. The caller then chooses among them.
    """
    path, expected = Path(path), Expected(required, aliases or {}, one_of)
    try:
        rows, separator = _rows(path, expected)
        top = list(islice(rows, ROWS_SEARCHED))
    except OSError as error:
        raise UserError(f"Cannot read the table {path}: {error.strerror}. Check the path.") from None
    position = expected.header_position(top)
    if not top or not column_name("".join(top[position])):
        raise UserError(f"{path} is empty. It needs a header row, and a row per record below.")
    if len(top[position]) > MOST_COLUMNS:
        raise UserError(f"{path} has over {MOST_COLUMNS:,} columns. Remove those that are not needed.")
    header = _cleaned(pa.array(top[position], pa.large_string())).tolist()
    if headless and is_data(header, top[position + 1 :]):
        position, header = position - 1, [f"column_{number}" for number in range(1, len(header) + 1)]
    names = expected.names(path, position + 1, header)
    position += extra_header_rows(top[position + 1 :])
    columns = _columns(path, chain(top[position + 1 :], rows), len(header), first_row=position + 2)
    frame = pd.DataFrame(dict(zip(names, columns, strict=True)))
    frame.index = pd.RangeIndex(position + 2, position + 2 + len(frame), name="row")
    filled = frame != ""
    headers = {
        name: spelling or name
        for name, spelling in zip(names, header, strict=True)
        if spelling or filled[name].any()
    }
    is_record = filled.any(axis="columns")
    if len(header) > 1:  # files pasted together repeat their header
        is_record &= (frame != header).any(axis="columns")
    return Table(path, frame.loc[is_record, list(headers)], headers, separator)


def _rows(path: Path, expected: Expected) -> tuple[Iterator[Row], str]:
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path} is over {MOST_BYTES:,} bytes, the limit for a table. Split it up.")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise UserError(f'{path}: {suffix} files are not read. Save it as xlsx or "CSV UTF-8".')
    if suffix in (".xlsx", ".xlsm"):
        from lobule.tables.workbook import workbook_rows

        return workbook_rows(path, expected), ","
    return delimited_rows(path, expected)


def _columns(path: Path, rows: Iterator[Row], width: int, first_row: int) -> list[pd.Series]:
    """Turn rows into Arrow columns a batch at a time, so that Python strings never pile up."""
    parts: list[list[pa.Array]] = [[] for _ in range(width)]
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        if max(map(len, batch)) > width:
            batch = [_cut(path, number, row, width) for number, row in enumerate(batch, start=first_row)]
        first_row += len(batch)
        if first_row * width > MOST_CELLS:
            raise UserError(f"{path} has over {MOST_CELLS:,} cells, the limit for a table. Split it up.")
        batch[0] = [*batch[0], *[""] * (width - len(batch[0]))]
        for part, cells in zip(parts, zip_longest(*batch, fillvalue=""), strict=True):
            part.append(pa.array(cells, pa.large_string()))
    return [_cleaned(pa.chunked_array(part, pa.large_string()).combine_chunks()) for part in parts]


def _cut(path: Path, number: int, row: Row, width: int) -> Row:
    if "".join(row[width:]).strip():
        raise UserError(
            f"{path}, row {number}: there are {len(row)} cells under a header of {width}. Name every column, "
            'and put quotation marks around a cell that holds the separator, such as "0,25".'
        )
    return row[:width]


def _cleaned(cells: pa.Array) -> pd.Series:
    column = pd.Series(pc.utf8_trim(cells, _BLANKS), dtype="str")
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        column = column.str.normalize("NFC")
    return unprotected(column)
