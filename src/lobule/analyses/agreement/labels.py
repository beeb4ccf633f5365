"""Which labels readers use, and in what order."""

from collections.abc import Sequence

import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed


def ordered_labels(given: pd.Series, order: Sequence[str] | None, source: str) -> tuple[list[str], bool]:
    """The labels, and whether they have an order. Whole numbers keep their spacing: 1 is two steps from 3."""
    found = sorted(given.unique())
    if order:
        if unknown := [label for label in found if match_key(label) not in map(match_key, order)]:
            raise UserError(f"order: {source} also has the label {listed(unknown)}. List every label.")
        return list(order), True
    numbered = given.str.fullmatch(r"0|[1-9]\d?")
    if numbered.all():
        numbers = list(map(int, found))
        return [str(number) for number in range(min(numbers), max(numbers) + 1)], True
    if numbered.any():
        raise UserError(
            f"{source} mixes numbers with {listed(given[~numbered].unique())}. Leave a read that wasn't "
            "made empty, or list all labels as order=[...]."
        )
    return found, False


def label_indices(given: pd.Series, labels: Sequence[str]) -> pd.Series:
    return given.map(match_key).map({match_key(label): index for index, label in enumerate(labels)})


def refuse_other_columns(reads: pd.DataFrame, source: str) -> None:
    """A row number or a diagnosis among the readers would drag every kappa down."""
    unshared = reads.groupby("label")["reader"].transform("nunique") == 1
    shares = unshared.groupby(reads["reader"]).mean()
    if len(shares) > 1 and (odd := list(shares.index[shares > 0.5])):
        raise UserError(
            f"{source}: most labels of {listed(odd)} are used by no other reader. Remove a column that isn't a "
            "reader's, name it object_id if it numbers the cases, or have all use the same labels."
        )
