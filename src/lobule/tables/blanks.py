"""Cells that hold no value."""

import pandas as pd

_MISSING = ("", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>")
# Among words these can be answers: a receptor status of "-", a treatment of "none".
_MISSING_AMONG_NUMBERS = ("none", "unknown", "missing", "nd", "n.d.", "-", "--", "\u2013", "\u2014", "?", ".")


def is_missing(cells: pd.Series, *, among_numbers: bool = False) -> pd.Series:
    """Which cells are blank, or say NA in one of its usual spellings."""
    return cells.str.lower().isin(_MISSING + _MISSING_AMONG_NUMBERS if among_numbers else _MISSING)


def is_nameless(cells: pd.Series) -> pd.Series:
    """Which cells cannot be identifiers: blanks, errors such as #REF!, and the caption of a summary row."""
    return cells.str.fullmatch(
        r"(#(n/a|[a-z/0]+[!?])|((grand |sub)?totals?|sum|mean|median|average):?)?", case=False
    )
