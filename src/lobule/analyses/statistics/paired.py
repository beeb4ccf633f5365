"""Differences within patients."""

from collections.abc import Sequence
from itertools import combinations

import pandas as pd

from lobule.analyses.statistics.ranks import false_discovery, signed_rank_test
from lobule.analyses.statistics.sample import group_names

COLUMNS = ["value", "first", "second", "patients", "mean_first", "mean_second", "cohens_dz", "p_patient"]


def side_by_side(table: pd.DataFrame, value: str, condition: str, patient: str) -> pd.DataFrame:
    """Means, with a row per patient and a column per condition."""
    means = table.groupby([patient, condition], observed=True)[value].mean().unstack()
    return means.reindex(columns=group_names(table[condition]))


def compare_within(table: pd.DataFrame, values: Sequence[str], condition: str, patient: str) -> pd.DataFrame:
    """A row per value and pair of conditions, over the patients who have both. Effects are second less first."""
    rows = []
    for value in values:
        wide = side_by_side(table, value, condition, patient)
        for first, second in combinations(wide.columns, 2):
            both = wide[[first, second]].dropna()
            change = both[second] - both[first]
            effect = change.mean() / change.std() if change.nunique() > 1 else float("nan")
            rows.append((value, first, second, len(both), *both.mean(), effect, signed_rank_test(change)))
    found = pd.DataFrame(rows, columns=COLUMNS)
    return found.assign(q_patient=false_discovery(found["p_patient"]))
