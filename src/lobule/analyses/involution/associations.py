"""Patients' mean measures, as van der Waerden scores, regressed on each clinical variable."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lobule.analyses.statistics import false_discovery

MOST_CATEGORIES = 10
FEWEST_SPARE_PATIENTS = 2


class Fit(NamedTuple):
    """A variable of three categories or more has a p value, but no slope."""

    patients: int
    slope: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan


def van_der_waerden(values: pd.DataFrame) -> pd.DataFrame:
    """The normal quantile of rank / (n + 1) in each column. Ties share a rank, and gaps stay gaps."""
    return (values.rank() / (values.count() + 1)).apply(stats.norm.ppf)


def testable(values: pd.Series) -> bool:
    """It varies, and is not a name or a remark."""
    kinds = values.nunique()
    is_number = pd.api.types.is_numeric_dtype(values)
    return kinds > 1 and (is_number or kinds <= min(MOST_CATEGORIES, values.count() / 2))


def associations(
    scores: pd.DataFrame, clinical: pd.DataFrame, variables: Sequence[str], age: str | None
) -> pd.DataFrame:
    """A row per variable and measure. Both tables have a row per patient, in one order."""
    rows = []
    for variable in variables:
        for measure in scores:
            score, values = scores[measure], clinical[variable]
            row = {"variable": variable, "contrast": _contrast(values), "measure": measure}
            row |= regress(score, values)._asdict()
            if age:
                adjusted = regress(score, values, clinical[age])
                row |= {f"{name}_adjusted": value for name, value in adjusted._asdict().items()}
            rows.append(row)
    table = pd.DataFrame(rows)
    for suffix in ("", "_adjusted") if age else ("",):
        after = list(table.columns).index(f"p{suffix}") + 1
        table.insert(after, f"q{suffix}", false_discovery(table[f"p{suffix}"]))
    return table


def regress(score: pd.Series, variable: pd.Series, *covariates: pd.Series) -> Fit:
    """Least squares on the patients who have every value, with an F test of the variable's terms."""
    complete = pd.concat([score, variable, *covariates], axis="columns").notna().all(axis="columns")
    y, given = score[complete].to_numpy(float), variable[complete]
    is_number = pd.api.types.is_numeric_dtype(given)
    terms = (given.to_frame() if is_number else pd.get_dummies(given, drop_first=True)).to_numpy(float)
    base = np.column_stack([np.ones(len(y)), *(covariate[complete] for covariate in covariates)])
    spare = len(y) - base.shape[1] - terms.shape[1]
    if spare < FEWEST_SPARE_PATIENTS or not np.ptp(y):
        return Fit(len(y))
    # What the covariates leave of each side has the same slope and residuals as the whole model.
    scale = np.linalg.norm(terms, axis=0)
    y, terms = (part - base @ np.linalg.lstsq(base, part)[0] for part in (y, terms))
    if not (terms.size and scale.all()) or np.linalg.svd(terms / scale, compute_uv=False).min() < 1e-9:
        return Fit(len(y))
    slopes = np.linalg.lstsq(terms, y)[0]
    explained, variance = np.square(terms @ slopes).sum(), np.square(y - terms @ slopes).sum() / spare
    p = stats.f.sf(explained / len(slopes) / variance, len(slopes), spare) if variance else 0.0
    if not is_number and variable.nunique() > 2:
        return Fit(len(y), p=p)
    margin = stats.t.ppf(0.975, spare) * math.sqrt(variance / np.square(terms).sum())
    return Fit(len(y), slopes[0], slopes[0] - margin, slopes[0] + margin, p)


def _contrast(values: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(values):
        return "per unit"
    first, *others = sorted(values.dropna().unique())
    return f"{others[0]} v {first}" if len(others) == 1 else f"any of {len(others) + 1} categories"
