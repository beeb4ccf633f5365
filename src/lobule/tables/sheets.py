"""The rows of a CSV file or a workbook, and the header among them."""

import csv
import datetime
import io
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit
from openpyxl import load_workbook
from openpyxl.utils import column_index_from_string
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lobule.errors import UserError, listed

# Finding the header below any title rows, and naming its columns.

ROWS_SEARCHED = 100
MOST_COLUMNS = 16_384

Row = Sequence[str]

# Spelt out, so that CD8+ and CD8 stay two columns.
_SYMBOLS = str.maketrans({"+": " plus ", "%": " percent ", "<": " below ", ">": " above "})
_NUMERIC = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*\s*")


def column_name(spelling: str) -> str:
    """The lower_snake name that a header gets: `Patient ID` is `patient_id`."""
    text = unicodedata.normalize("NFC", spelling).lower().translate(_SYMBOLS)
    return "_".join(re.findall(r"[^\W_]+", text))


def header_key(spelling: str) -> str:
    """Equal for headers that differ only in case, spacing or punctuation, as `PatientID` and `patient_id` do."""
    return column_name(spelling).replace("_", "")


@dataclass(frozen=True)
class Expected:
    """The columns that a caller knows, and how else people spell them."""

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
        """A row of data can hold a header's word too, as `case` among cases and controls. Then the word recurs."""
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
    """Whether a table starts with numbers that recur below them. 1, 2, 3... may number the columns instead."""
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
    """Titles and notes are narrower than the table below them."""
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


# Rows of a CSV or TSV file.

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


# Rows of an xlsx workbook, as text.

MOST_UNPACKED_BYTES = 2**30
MOST_SHEET_CELLS = 30_000_000

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d+)"[^>/]*>')
_DECLARED_END = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d+)"')
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_PADDED_OR_ERROR = re.compile(rb'formatCode="[^".]*00| t="e"')
_PADDED_FORMAT = re.compile(r'((?:"[^"]*"|\\.)*)(00+)')


def workbook_rows(path: Path, expected: Expected) -> Iterator[Row]:
    try:
        has_styled_text = _inspect(path)
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _chosen_sheet(path, workbook, expected)
        cells: list[list[Any]] = sheet.to_python(skip_empty_area=False)
        if has_styled_text:
            _show_as_styled(path, sheet.name, cells)
    except (CalamineError, zipfile.BadZipFile, zlib.error, SyntaxError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not a readable xlsx workbook ({error}). It may be damaged or have a password: "
            'open it and save it again as xlsx or "CSV UTF-8".'
        ) from None
    # A patient's cell is often merged down the rows of their slides.
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        for row in cells[first + 1 : last + 1]:
            row[column : column + 1] = cells[first][column : column + 1]
    return map(_texts, cells)


def _inspect(path: Path) -> bool:
    """Refuse what calamine would misread or run out of memory on. True if it would miss some text."""
    has_styled_text = False
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MOST_UNPACKED_BYTES:
            raise UserError(f"{path} unpacks to over {MOST_UNPACKED_BYTES:,} bytes. Save the sheet as CSV.")
        for name in archive.namelist():
            if not name.startswith(("xl/worksheets/", "xl/styles")):
                continue
            xml = archive.read(name)
            has_styled_text |= bool(_PADDED_OR_ERROR.search(xml))
            if b"</f>" in xml and (cell := _UNCALCULATED.search(xml)):
                raise UserError(
                    f"{path}, cell {cell[1].decode()}: the formula has no stored result. "
                    "Open the workbook in a spreadsheet program and save it."
                )
            declared = _DECLARED_END.findall(xml[:4096])
            # The declared area includes cells that are only formatted, so look closer before refusing.
            if _area(declared) > MOST_SHEET_CELLS and _area(_FILLED_CELL.findall(xml)) > MOST_SHEET_CELLS:
                raise UserError(
                    f"{path} has a sheet that spans over {MOST_SHEET_CELLS:,} cells. "
                    "Delete stray cells far from the table, or save it as CSV."
                )
    return has_styled_text


def _area(cells: list[tuple[bytes, bytes]]) -> int:
    width = max((column_index_from_string(column.decode()) for column, _ in cells), default=0)
    return width * max((int(row) for _, row in cells), default=0)


def _chosen_sheet(path: Path, workbook: CalamineWorkbook, expected: Expected) -> CalamineSheet:
    """The visible sheet with the required columns; failing that, the widest one that has content."""
    sheets = [
        workbook.get_sheet_by_name(sheet.name, load_merged_cells=True)
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        raise UserError(f"{path} is empty. It needs a header row, and a row per record below.")
    fitting = [
        sheet
        for sheet in sheets
        if sheet.width > 1 and any(expected.fits(_texts(row)) for row in sheet.to_python(nrows=ROWS_SEARCHED))
    ]
    if len(fitting) > 1:
        raise UserError(
            f"{path} has several sheets that could be the table: {listed(sheet.name for sheet in fitting)}. "
            "Hide the others, or save the right one as a file of its own."
        )
    return fitting[0] if fitting else max(sheets, key=lambda sheet: sheet.width)


def _show_as_styled(path: Path, sheet_name: str, cells: list[list[Any]]) -> None:
    """Put in what only the slower openpyxl sees: errors such as #REF!, and 7 formatted as 007 or P007."""
    with warnings.catch_warnings(), path.open("rb") as stream:
        warnings.simplefilter("ignore")  # about drawings and validation rules, which are not read
        sheet = load_workbook(stream, read_only=True, data_only=True)[sheet_name]
        for values, row in zip(
            cells, sheet.iter_rows(max_col=len(cells[0]), max_row=len(cells)), strict=False
        ):
            for column, cell in enumerate(row):
                if cell.data_type == "e":
                    values[column] = cell.value
                elif cell.data_type == "n" and (digits := _text(cell.value)).isdecimal():
                    values[column] = _padded(digits, cell.number_format)


def _padded(digits: str, number_format: str) -> str:
    padding = _PADDED_FORMAT.fullmatch(number_format)
    return re.sub(r'["\\]', "", padding[1]) + digits.zfill(len(padding[2])) if padding else digits


def _texts(row: list[Any]) -> list[str]:
    return [value if type(value) is str else _text(value) for value in row]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else repr(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)
