"""Rows of a CSV or TSV file."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lobule.errors import UserError
from lobule.tables.header import ROWS_SEARCHED, Expected, Row

SEPARATORS = ",;\t|"
_CHARACTERS_SEARCHED = 1_000_000
_HOW_TO_SAVE = 'In Excel, choose Save As and then "CSV UTF-8" or "Excel Workbook (.xlsx)".'


def delimited_rows(path: Path, expected: Expected) -> Iterator[Row]:
    text = read_text(path)
    start = text[:_CHARACTERS_SEARCHED]
    separator = max(SEPARATORS, key=lambda separator: _fit(start, separator, expected))
    rows_read = 0
    try:
        for row in _split(text, separator, strict=True):
            rows_read += 1
            yield row
    except csv.Error as error:
        raise UserError(
            f'{path}, row {rows_read + 1}: a cell that opens with a quotation mark (") has no closing one, '
            f"or is over {csv.field_size_limit():,} characters long ({error}). Correct that cell."
        ) from None


def read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the file is not UTF-8 text. {_HOW_TO_SAVE}") from None
    if "\0" in text:
        raise UserError(f"{path} holds zero bytes, so it is not UTF-8 text. {_HOW_TO_SAVE}")
    return text


def _split(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )


def _fit(start: str, separator: str, expected: Expected) -> tuple[bool, int, int]:
    """How well a separator explains the top of the file. The commonest one may be a decimal comma."""
    top: list[Row] = []
    with suppress(csv.Error):  # reported, with its row, by the real reading
        top.extend(islice(_split(start, separator, strict=False), ROWS_SEARCHED))
    if not top:
        return False, 0, 0
    header = top[expected.header_position(top)]
    as_wide = sum(len(row) == len(header) for row in top) if len(header) > 1 else 0
    return not expected.missing_from(header), as_wide, len(header)
