"""Whether something else tracks the groups, and the tests that allow for it."""

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from lobule.analyses.statistics.comparison import LEVEL, PERMUTATIONS

# Whether something else tracks the groups, and the test that allows for it.

MOST_SIMULATED_CELLS = 500


def tracks(counts: pd.DataFrame) -> bool:
    """Whether patients' counts by batch and group are more uneven than chance, or no batch mixes groups."""
    observed = counts.to_numpy()
    if min(observed.shape) < 2:
        return False
    if ((observed > 0).sum(axis=1) == 1).all() and observed.sum() >= 2 * len(observed):
        return True
    # Small counts are the rule here, and the chi-squared approximation fails on them.
    simulated = stats.MonteCarloMethod(n_resamples=PERMUTATIONS, rng=np.random.default_rng(0))
    method = simulated if observed.size <= MOST_SIMULATED_CELLS else None
    return bool(stats.chi2_contingency(observed, correction=False, method=method).pvalue < LEVEL)


def stratified_rank_test(values: pd.Series, in_second: pd.Series, strata: pd.Series) -> float:
    """Van Elteren's test of two groups, which ranks patients only against those of their own stratum."""
    excess = variance = 0.0
    for _, part in values.dropna().groupby(strata):
        size, second = len(part), in_second[part.index].to_numpy(bool)
        if 0 < second.sum() < size:
            scores = stats.rankdata(part) / (size + 1) - 0.5
            excess += scores[second].sum()
            variance += second.sum() * (size - second.sum()) / size * scores.var(ddof=1)
    return float(2 * stats.norm.sf(abs(excess) / math.sqrt(variance))) if variance else math.nan


# Whether a measurement tells two groups apart once clinical variables are allowed for.

COLUMNS = ["term", "patients", "odds_ratio", "low", "high", "p_wald", "p_likelihood_ratio", "note"]
# In log odds per standard deviation. Only a coefficient that is running off to infinity is so uncertain.
LARGEST_ERROR = 30
PATIENTS_PER_TERM = 5
SEPARATED = "the groups are separated, so the odds ratio is unbounded"
REDUNDANT = "constant, or determined by the other terms"
CROWDED = f"under {PATIENTS_PER_TERM} patients of the smaller group per term, so p may be too small"


def logistic_model(outcome: pd.Series, predictors: pd.DataFrame) -> pd.DataFrame:
    """A row per term, from a row per patient. Patients who lack a predictor are left out.

    The first predictor is the one in question. Odds are per standard deviation of a number, and against
    the first level of a text column.
    """
    complete = predictors.dropna()
    events = outcome[complete.index].astype(float)
    terms = pd.concat([_terms(complete[name]) for name in complete], axis="columns")
    design = np.column_stack([np.ones(len(terms)), terms])
    if events.nunique() < 2 or len(terms) <= design.shape[1]:
        return pd.DataFrame(
            {"term": terms.columns, "patients": len(terms), "note": "too few patients"}
        ).reindex(columns=COLUMNS)
    crowded = events.value_counts().min() < PATIENTS_PER_TERM * terms.shape[1]
    full, rank, rows = _fit(events, design), np.linalg.matrix_rank(design), []
    for position, term in enumerate(terms, 1):
        row = {"term": term, "patients": len(terms), "note": REDUNDANT}
        others = np.delete(design, position, axis=1)
        if np.linalg.matrix_rank(others) < rank:
            gain = _fit(events, others).deviance - full.deviance
            bounded = full.bse[position] < LARGEST_ERROR
            notes = [SEPARATED] * int(not bounded) + [CROWDED] * int(crowded)
            row |= {"p_likelihood_ratio": stats.chi2.sf(gain, 1), "note": "; ".join(notes)}
            if not bounded and position > 1:
                del row["p_likelihood_ratio"]  # Any column at all can tip nearly separated groups apart.
            if bounded:
                odds = np.exp([full.params[position], *full.conf_int()[position]])
                row |= zip(COLUMNS[2:6], (*odds, full.pvalues[position]), strict=True)
        rows.append(row)
    return pd.DataFrame(rows, columns=COLUMNS)


def _terms(column: pd.Series) -> pd.DataFrame:
    if pd.api.types.is_numeric_dtype(column):
        return ((column - column.mean()) / column.std() if column.nunique() > 1 else column * 0).to_frame()
    return pd.get_dummies(column, prefix=str(column.name), prefix_sep="=", drop_first=True, dtype=float)


def _fit(events: pd.Series, design: np.ndarray) -> Any:
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    with warnings.catch_warnings(action="ignore"):  # about separation, which the caller finds term by term
        return GLM(events.to_numpy(), design, Binomial()).fit()
