"""Rows of an xlsx workbook, as text."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils import column_index_from_string
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lobule.errors import UserError, listed
from lobule.tables.sheets import ROWS_SEARCHED, Expected, Row

MOST_UNPACKED_BYTES = 2**30
MOST_SHEET_CELLS = 30_000_000

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d+)"[^>/]*>')
_DECLARED_END = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d+)"')
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_PADDED_OR_ERROR = re.compile(rb'formatCode="[^".]*00| t="e"')
_PADDED_FORMAT = re.compile(r'((?:"[^"]*"|\\.)*)(00+)')


def workbook_rows(path: Path, expected: Expected) -> Iterator[Row]:
    """The rows of the sheet that has the expected columns, with each cell as the text that Excel shows."""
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
