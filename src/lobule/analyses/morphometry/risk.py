"""Oncotype DX DCIS scores, their risk groups, and the contrasts between those."""

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.tables import column_name, read_table

LOW, INTERMEDIATE, HIGH = RISKS = ("low", "intermediate", "high")
CUTS = (39, 55)
# The groups of higher risk, and those of lower.
CONTRASTS = {
    "high_vs_low": ([HIGH], [LOW]),
    "high_vs_intermediate": ([HIGH], [INTERMEDIATE]),
    "intermediate_vs_low": ([INTERMEDIATE], [LOW]),
    "rest_vs_low": ([HIGH, INTERMEDIATE], [LOW]),
    "high_vs_rest": ([HIGH], [INTERMEDIATE, LOW]),
}


def read_risks(clinical: pd.DataFrame | None, score: str | None, path: str | None) -> pd.DataFrame:
    """`score` and `risk` of the patients who have one. With groups alone, `score` is just their order."""
    clinical = pd.DataFrame() if clinical is None else clinical
    if score or "score" in clinical:
        scores = _scores(clinical, score or "score", path)
        codes = np.searchsorted(CUTS, scores, side="right")
    else:
        named = clinical["risk"].dropna().astype(str).map(match_key) if "risk" in clinical else pd.Series()
        if unknown := sorted(set(named) - set(RISKS)):
            raise UserError(
                f"{path}: risk is {listed(unknown)}. Use {listed(RISKS)}, or give a score column."
            )
        codes = pd.Index(RISKS).get_indexer(named)
        scores = pd.Series(codes, named.index, float)
    return pd.DataFrame({"score": scores, "risk": pd.Categorical.from_codes(codes, RISKS)}, scores.index)


def higher_risk(risks: pd.Series, contrast: str) -> pd.Series:
    """1 or 0 for each patient in the contrast."""
    higher, lower = CONTRASTS[contrast]
    return risks[risks.isin(higher + lower)].isin(higher).astype(int)


def clinical_column(clinical: pd.DataFrame, name: str, path: str | None) -> pd.Series:
    if column_name(name) not in clinical:
        raise UserError(f"{path} has no column '{name}'. Choose from: {listed(clinical.columns, 30)}.")
    return clinical[column_name(name)].dropna()


def _scores(clinical: pd.DataFrame, column: str, path: str | None) -> pd.Series:
    if clinical.columns.empty and not path:
        raise UserError(f"score={column} names a column of the patients' table. Give that as patients=FILE.")
    scores = clinical_column(clinical, column, path)
    if len(scores) and not pd.api.types.is_numeric_dtype(scores):
        read_table(str(path), (column_name(column),)).numbers(column)  # names the row that is not a number
    scores = scores.astype(float)
    if wrong := list(scores.index[~scores.between(0, 100)]):
        raise UserError(
            f"{path}: {column} of patient {listed(wrong)} is outside 0 to 100. Leave an unknown score blank."
        )
    return scores
