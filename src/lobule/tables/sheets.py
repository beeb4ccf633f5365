"""Finding a table's header below any title rows, naming its columns, and splitting text into rows."""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

from bs4 import UnicodeDammit

from lobule.errors import UserError, listed

ROWS_SEARCHED = 100
MOST_COLUMNS = 16_384

Row = Sequence[str]

# Spelt out, so that CD8+ and CD8 stay two columns.
_SYMBOLS = str.maketrans({"+": " plus ", "%": " percent ", "<": " below ", ">": " above "})
_NUMERIC = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*\s*")

SEPARATORS = ",;\t|"
_CHARACTERS_SEARCHED = 1_000_000
_HOW_TO_SAVE = 'In Excel, choose Save As and then "CSV UTF-8" or "Excel Workbook (.xlsx)".'

# The library logs a warning even for an empty file. What matters is raised as an error, so keep it off the terminal.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def column_name(spelling: str) -> str:
    """The lower_snake name that a header gets: `Patient ID` is `patient_id`."""
    text = unicodedata.normalize("NFC", spelling).lower().translate(_SYMBOLS)
    return "_".join(re.findall(r"[^\W_]+", text))


def header_key(spelling: str) -> str:
    """A header without case, spacing or punctuation, so that `PatientID` equals `patient_id`."""
    return column_name(spelling).replace("_", "")


@dataclass(frozen=True)
class Expected:
    """The columns that a caller expects and their other spellings, by which the header row is found."""

    required: Sequence[str]
    aliases: Mapping[str, Sequence[str]]
    one_of: Sequence[str] = ()
    """The header is a row that has any of these, if there is such a row."""

    def fits(self, row: Row) -> bool:
        """Whether this row could be the header."""
        if self.missing_from(row):
            return False
        return not self.one_of or not self._one_of_keys.isdisjoint(map(header_key, row))

    @cached_property
    def _one_of_keys(self) -> set[str]:
        return set(map(header_key, self.one_of))

    def missing_from(self, row: Row) -> list[str]:
        """The required columns that this row lacks."""
        present = {header_key(cell) for cell in row}
        return [
            name
            for name in self.required
            if present.isdisjoint(map(header_key, (name, *self.aliases.get(name, ()))))
        ]

    def header_position(self, top: Sequence[Row]) -> int:
        """The first row with every required column, or else the one that looks most like a header."""
        # cBioPortal describes the columns in rows that start with #, above the real header.
        comments = len(list(takewhile(lambda row: row and row[0].startswith("#"), top)))
        if comments < 2:  # a header may start with a column called #
            comments = 0
        if self.required or self.one_of:
            order = (*range(comments, len(top)), *range(comments))
            fitting = (at for at in order if self._heads(top, at))
            if (first := next(fitting, None)) is not None:
                return first if _width(top[first]) > 2 else _below_title(top, first, fitting)
        start = comments if comments < len(top) else 0
        return start + _first_full_row(top[start:])

    def _heads(self, top: Sequence[Row], position: int) -> bool:
        """Whether this row is a header. A row of data may hold a header's word too, but then the word recurs.

        An example is `case`, in a column of cases and controls.
        """
        row = top[position]
        if len(row) > MOST_COLUMNS or not self.fits(row):
            return False
        words = [column for column, cell in enumerate(row) if header_key(cell) in self._one_of_keys]
        others = [other for other in top if other != row and len(other) == len(row)]
        recurs = (any(other[column] == row[column] for other in others) for column in words)
        return not position or not words or not all(recurs)

    def names(self, path: Path, row_number: int, header: Row) -> list[str]:
        """A distinct name for every cell of the header."""
        place = f"{path}, row {row_number}"
        filled = [cell.strip() for cell in header if cell.strip()]
        if all(map(_NUMERIC.fullmatch, filled)):
            raise UserError(
                f"{place}: {listed(filled)} are numbers, not column names. Add a header row above them."
            )
        if missing := self.missing_from(header):
            raise UserError(
                f"{path} has no column {listed(missing)}. Its header (row {row_number}) has: "
                f"{listed(filled, most=30)}. Rename or add the column."
            )
        names = [column_name(cell) or f"column_{number}" for number, cell in enumerate(header, start=1)]
        letters = [header_key(cell) for cell in header]
        for name in (*self.required, *self.aliases):
            accepted = {header_key(name)}
            if accepted.isdisjoint(letters):
                accepted = {header_key(alias) for alias in self.aliases.get(name, ())}
            names = [name if found in accepted else old for found, old in zip(letters, names, strict=True)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            clashing = [repr(cell) for cell, other in zip(header, names, strict=True) if other == name]
            raise UserError(
                f"{place}: the columns {listed(clashing)} would all be read as {name}. "
                "Rename or remove all but one."
            )
        return names


def is_data(first: Row, below: Sequence[Row]) -> bool:
    """Whether a first row is data and not a header: it is numbers that recur below, and not just 1, 2, 3..."""
    filled, seen = [cell for cell in first if cell], {cell.strip() for row in below for cell in row}
    counting = filled == [str(number) for number in range(1, len(filled) + 1)]
    return all(map(_NUMERIC.fullmatch, filled)) and not counting and seen.issuperset(filled)


def _below_title(top: Sequence[Row], first: int, later: Iterable[int]) -> int:
    """A title such as `Study ID, ABC-1` has a header's word in it, but is narrower than the real header."""
    wider = (at for at in later if at > first and _width(top[at]) > _width(top[first]))
    return next((at for at in wider if not any(map(_NUMERIC.fullmatch, top[at]))), first)


def extra_header_rows(below: Sequence[Row]) -> int:
    """How many rows under the header still describe the columns. TCGA's end with a row of `CDE_ID:` codes."""
    coded = (count for count, row in enumerate(below[:2], start=1) if row and row[0].startswith("CDE_ID:"))
    return next(coded, 0)


def _first_full_row(top: Sequence[Row]) -> int:
    """The position of the first row as wide as the table. Titles and notes above it are narrower."""
    widths = {position: width for position, row in enumerate(top) if (width := _width(row))}
    counts = Counter(widths.values())
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    full = next((position for position, width in widths.items() if width >= usual), 0)
    above = [position for position in widths if position < full]
    # Numbers mean data: then the rows are too wide for their header, and that must come to light.
    if above and any(map(_NUMERIC.fullmatch, top[full])):
        all_numbers = all(_NUMERIC.fullmatch(cell) for cell in top[full] if cell.strip())
        if all_numbers or widths[above[-1]] > 1:
            return above[-1]
    return full


def _width(row: Row) -> int:
    return max((number for number, cell in enumerate(row, start=1) if cell.strip()), default=0)


# CSV and TSV files.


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
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup
    # If those fail the library guesses another encoding, and a wrong guess would garble ids and labels.
    is_expected = str(decoded.original_encoding).startswith(("utf-", "cp1252"))
    if text is None or "\0" in text or not is_expected or (text and decoded.contains_replacement_characters):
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
