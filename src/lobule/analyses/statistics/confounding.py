"""Whether something else tracks the groups, and the test that allows for it."""

import math

import numpy as np
import pandas as pd
from scipy import stats

from lobule.analyses.statistics.ranks import LEVEL, PERMUTATIONS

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
