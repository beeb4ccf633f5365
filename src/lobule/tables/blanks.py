"""Cells that hold no value."""

import pandas as pd

_NOT_KNOWN = ("available", "applicable", "evaluated", "reported", "recorded", "allowed to collect")
_MISSING = (
    *("", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "[unknown]"),
    *(form.format(word) for word in _NOT_KNOWN for form in ("not {}", "[not {}]")),
)
# Among words these can be answers: a receptor status of "-", a treatment of "none".
_MISSING_AMONG_NUMBERS = ("none", "unknown", "missing", "nd", "n.d.", "-", "--", "\u2013", "\u2014", "?", ".")
_BRACKETED_NOTE = r"\[[a-z][a-z ]+\]"


def is_missing(cells: pd.Series, *, among_numbers: bool = False) -> pd.Series:
    """Which cells of a column are blank, or say NA in one of its usual spellings.

    Those include the GDC's `--`, and TCGA's notes in brackets, such as `[Discrepancy]`.
    """
    cells = cells.str.lower()
    missing = cells.isin(_MISSING + _MISSING_AMONG_NUMBERS if among_numbers else _MISSING)
    if not cells.isin(("+", "++")).any():  # beside these, -- is a staining score
        missing |= cells == "--"
    notes = cells.str.fullmatch(_BRACKETED_NOTE)
    # If nothing else is in the column, brackets are just how its values are written.
    return missing if (missing | notes).all() and not among_numbers else missing | notes


def is_nameless(cells: pd.Series) -> pd.Series:
    """Which cells cannot be identifiers: blanks, errors such as #REF!, a summary row's caption, a code fence."""
    return cells.str.fullmatch(
        r"(`{3}\w*|#(n/a|[a-z/0]+[!?])|((grand |sub)?totals?|sum|mean|median|average):?)?", case=False
    )
