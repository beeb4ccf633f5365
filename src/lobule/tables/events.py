"""Times to an event, read from a table's column of times and its column that says who had the event."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lobule.errors import UserError, listed
from lobule.tables.cells import is_missing
from lobule.tables.table import Table

# Words that say by themselves what happened, as `_key` spells them. A column may hold one kind of event.
_EVENTS = {
    "death": "dead|death|died|deceased|expired",
    "death from the disease": "dod|(dead|died)(of|from)(disease|(breast)?cancer)",
    "recurrence": "(recur(red|rence|rent)|relapsed?|progress(ed|ion))+",
    "metastasis": "metastas[ie]s",
    "event": "event",
}
_NO_EVENT = (
    "alive|living|censor(ed)?|ned|losttofollowup|(disease|event|recurrence|relapse|progression)free"
    f"|(no|not|non)({'|'.join(_EVENTS.values())}|evidenceofdisease)"
)
# These answer the question that the column's name asks, so the name must be that of an event.
_YES, _NO = "1|yes|y|true|t", "0|no|n|false|f|none"
_EVENT_NAMES = re.compile(r"event|death|dead|died|deceased|mortal|recur|relaps|progress|metasta|fail")
# By convention 1 is the event here, but "yes" under DFS could as well mean free of disease.
_CONVENTIONAL_NAMES = re.compile(
    r"((os|dss|bcss|[dpr]f[si]|dmfs|drfs|efs)_?)?(status|stat|ind(icator)?)?|e|delta|observed"
)
_OPPOSITE_NAMES = re.compile(
    r"cens|alive|living|(^|_)(no|non|not|without)(_|rec|rel|ev)|^(?!.*free.*event).*free"
)


@dataclass(frozen=True)
class Outcomes:
    """Each row's follow-up, indexed as `Table.frame` is. Rows that lack a time or a status are left out."""

    time: pd.Series
    event: pd.Series
    """True for an event at that time, False for a patient who was censored then."""
    competing: pd.Series
    """True where a competing event ended the follow-up. `event` is False there."""
    reading: str
    """A sentence that says which values were taken for the event, for the user to check."""


def read_outcomes(
    table: Table, time: str, event: str, event_value: Any = None, competing_value: Any = None
) -> Outcomes:
    """Read times and events, refusing any coding that could be meant either way round.

    Args:
        time: The column of times from a common origin, such as surgery, to the event or the last follow-up.
        event: The column that says which of the two it was.
        event_value: The value, or list of values, that means the event. All others then mean censored.
        competing_value: Likewise for an event that rules the other out, such as death from another cause.
    """
    time, event = table.column(time), table.column(event)
    times, cells = _times(table, time), table.frame[event]
    stated = ~is_missing(cells, among_numbers=True) | (cells.str.lower() == "none")
    if event_value is None:
        happened = _self_explanatory(table, event, cells[stated]).reindex(cells.index, fill_value=False)
    else:
        happened = _has_value(table, event, event_value, "event_value")
    competing = _has_value(
        table, event, [] if competing_value is None else competing_value, "competing_value"
    )
    if (both := cells[competing & happened]).size:
        raise UserError(
            f"competing_value: {both.iloc[0]} is the event itself. Choose another value of {event}."
        )
    stated |= happened | competing
    if not (stated & ~happened & ~competing).any() and (blank := (cells == "") & times.notna()).any():
        if event_value is None:
            raise UserError(
                f"{table.path}: {table.headers[event]} marks events only, and is blank in row "
                f"{listed(cells.index[blank], 5)}. If a blank means no event, add "
                f"event_value={cells[happened].iloc[0]}. If it means unknown, write NA."
            )
        stated |= blank
    _require_times_of_both(table, time, times[stated], happened[stated])
    known = stated & times.notna()
    events, censored, rivals = (
        f"{listed(cells[rows].replace('', 'a blank').unique(), 5) or 'no value'} ({rows.sum():,} rows)"
        for rows in (known & happened, known & ~happened & ~competing, known & competing)
    )
    reading = f"In {table.headers[event]}, the event is {events} and censored is {censored}."
    if competing.any():
        reading += f" The competing event is {rivals}."
    return Outcomes(times[known], happened[known], competing[known], reading)


def _has_value(table: Table, column: str, values: Any, setting: str) -> pd.Series:
    """Which rows hold one of a setting's values. `1:DECEASED` is both 1 and deceased, and 1 is also yes and TRUE."""
    cells = table.frame[table.column(column)]
    spellings = {cell: _spellings(cell) for cell in cells.unique()}
    wanted = []
    for value in [values] if isinstance(values, str | int | float) else values:
        found = [cell for cell, keys in spellings.items() if _key(str(value)) in keys]
        if not found:
            raise UserError(
                f"{setting}={value}: {table.path} has no such value in the column {column}. "
                f"Choose from: {listed(filter(None, spellings))}."
            )
        wanted += found
    return cells.isin(wanted)


def _key(cell: str) -> str:
    """A value without its case, spaces and punctuation; a number without trailing zeros; yes as 1 and no as 0."""
    if re.fullmatch(r"-?\d+([.,]\d+)?", cell):
        return f"{float(cell.replace(',', '.')):g}"
    key = re.sub(r"[\W_]", "", cell.casefold()) or cell
    return "1" if re.fullmatch(_YES, key) else "0" if re.fullmatch(_NO, key) else key


def _spellings(cell: str) -> list[str]:
    """The keys of a cell. The last is its word, if it has both a code and a word, as cBioPortal writes them."""
    coded = re.fullmatch(r"(\d+)\s*[-:=]\s*(\D.*)", cell)
    return [_key(part) for part in (cell, *(coded.groups() if coded else ()))]


def _self_explanatory(table: Table, column: str, cells: pd.Series) -> pd.Series:
    """Which cells are events, where the values and the column's name leave no doubt."""
    words = {cell: _spellings(cell)[-1] for cell in cells.unique()}
    kinds = {
        cell: next((kind for kind, pattern in _EVENTS.items() if re.fullmatch(pattern, word)), None)
        for cell, word in words.items()
    }
    answers = [cell for cell, word in words.items() if word == "1"]
    events = [cell for cell, kind in kinds.items() if kind] + answers
    unread = [
        cell for cell in words if cell not in events and not re.fullmatch(f"0|{_NO_EVENT}", words[cell])
    ]
    conventional = _CONVENTIONAL_NAMES.fullmatch(column) and all(cell[0].isdigit() for cell in answers)
    if unread or len({kinds[cell] for cell in events}) > 1:
        doubt = "Lobule can't tell which of them mean the event"
    elif answers and (_OPPOSITE_NAMES.search(column) or not (_EVENT_NAMES.search(column) or conventional)):
        doubt = f"under that name {answers[0]} could mean either the event or its absence"
    elif events:
        return cells.isin(events)
    else:
        doubt = "none of them is an event"
    counts = listed(f"{cell} ({count:,} rows)" for cell, count in cells.value_counts().items())
    raise UserError(
        f"{table.path}: the column {table.headers[column]} holds {counts or 'no values'}, and {doubt}. "
        "Name the value that means the event with event_value=VALUE, or several with event_value=[A,B]."
    )


def _times(table: Table, column: str) -> pd.Series:
    cells, where = table.frame[column], f"{table.path}, column {table.headers[column]}"
    if (dates := cells[cells.str.match(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}(\s|T|$)")]).size:
        raise UserError(
            f"{where}: {dates.iloc[0]} in row {dates.index[0]} is a date. Give a column of the time from "
            "diagnosis or surgery to the event or the last follow-up, in days, months or years."
        )
    times = pd.Series(table.numbers(column), cells.index)
    if (negative := times[times < 0]).size:
        raise UserError(
            f"{where}: the time is negative in row {listed(negative.index)}. Correct it, or leave it blank."
        )
    if np.isin(times.dropna(), (0, 1)).all():
        raise UserError(f"{where}: it holds no times other than 0 and 1. Name the column of follow-up times.")
    return times


def _require_times_of_both(table: Table, column: str, times: pd.Series, happened: pd.Series) -> None:
    """A column such as days_to_death is filled in for one side only. Dropping the other would bias every result."""
    for side, rows in (("with the event", happened), ("without the event", ~happened)):
        lacking = int((~(times[rows] > 0)).sum())
        if lacking > max(1, rows.sum() / 2) and (times[~rows] > 0).mean() > 0.5:
            raise UserError(
                f"{table.path}: {table.headers[column]} is blank or 0 in {lacking:,} of the {rows.sum():,} rows "
                f"{side}. Make one column that has the time of the event, or else of the last follow-up."
            )
    if not (happened & times.notna()).any():
        raise UserError(
            f"{table.path}: no row with the event has a time in {table.headers[column]}. Fill it in."
        )
