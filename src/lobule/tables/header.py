"""Finding the header below any title rows, and naming its columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lobule.errors import UserError, listed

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


def _letters(spelling: str) -> str:
    return column_name(spelling).replace("_", "")


@dataclass(frozen=True)
class Expected:
    """The columns that a caller knows, and how else people spell them."""

    required: Sequence[str]
    aliases: Mapping[str, Sequence[str]]

    def missing_from(self, row: Row) -> list[str]:
        present = {_letters(cell) for cell in row}
        return [
            name
            for name in self.required
            if present.isdisjoint(map(_letters, (name, *self.aliases.get(name, ()))))
        ]

    def header_position(self, top: Sequence[Row]) -> int:
        """The first row with every required column, or else the one that looks most like a header."""
        if self.required:
            for position, row in enumerate(top):
                if len(row) <= MOST_COLUMNS and not self.missing_from(row):
                    return position
        return _first_full_row(top)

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
        letters = [_letters(cell) for cell in header]
        for name in (*self.required, *self.aliases):
            accepted = {_letters(name)}
            if accepted.isdisjoint(letters):
                accepted = {_letters(alias) for alias in self.aliases.get(name, ())}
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
