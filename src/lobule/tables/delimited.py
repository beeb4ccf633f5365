"""Rows of a CSV or TSV file."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from bs4 import UnicodeDammit

from lobule.errors import UserError
from lobule.tables.header import ROWS_SEARCHED, Expected, Row

SEPARATORS = ",;\t|"
_CHARACTERS_SEARCHED = 1_000_000
_HOW_TO_SAVE = 'In Excel, choose Save As and then "CSV UTF-8" or "Excel Workbook (.xlsx)".'


def delimited_rows(path: Path, expected: Expected) -> tuple[Iterator[Row], str]:
    """The file's rows, and the separator between their cells."""
    text = read_text(path)
    start = text[:_CHARACTERS_SEARCHED]
    separator = max(SEPARATORS, key=lambda separator: _fit(start, separator, expected))
    return _checked_rows(path, text, separator), separator


def _checked_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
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
    """A file's text, in the encodings that Excel saves: UTF-16 or UTF-8 by its mark, else UTF-8, else cp1252."""
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UserError(f"{path} is not a text file in UTF-8, UTF-16 or cp1252. {_HOW_TO_SAVE}")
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
    return expected.fits(header), as_wide, len(header)
