"""Rank tests that give NaN, not an error or a warning, where there is nothing to test."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

LEVEL = 0.05
# The exact null distribution costs time that grows with the square of the larger group.
EXACT_SMALLER, EXACT_LARGER = 8, 200
EXACT_PAIRS = 50
PERMUTATIONS = 9999
FEWEST_FOR_T = 10


def rank_test(samples: Sequence[np.ndarray]) -> float:
    """Two-sided p of the rank-sum test, or of Kruskal and Wallis's for more than two samples."""
    samples = [sample for sample in samples if len(sample)]
    if len(samples) < 2:
        return math.nan
    distinct = len(np.unique(np.concatenate(samples)))
    if distinct == 1:
        return 1.0
    if len(samples) > 2:
        return float(stats.kruskal(*samples).pvalue)
    smaller, larger = sorted(map(len, samples))
    exact = smaller <= EXACT_SMALLER and larger <= EXACT_LARGER and distinct == smaller + larger
    return float(stats.mannwhitneyu(*samples, method="exact" if exact else "asymptotic").pvalue)


def signed_rank_test(differences: ArrayLike) -> float:
    """Two-sided p of Wilcoxon's test, over the differences that are defined."""
    defined = np.asarray(differences, float)
    defined = defined[np.isfinite(defined)]
    if len(defined) < 2:
        return math.nan
    changed = defined[defined != 0]
    if len(changed) > EXACT_PAIRS:
        return float(stats.wilcoxon(changed, method="asymptotic", correction=True).pvalue)
    # SciPy's exact method is wrong for ties, and its permutations take seconds. Doubled ranks are whole.
    ranks = (2 * stats.rankdata(np.abs(changed))).astype(int)
    null = np.ones(1)
    for rank in ranks:
        null = (np.pad(null, (0, rank)) + np.pad(null, (rank, 0))) / 2
    smaller = min(ranks[changed > 0].sum(), ranks[changed < 0].sum())
    return float(min(1, 2 * null[: smaller + 1].sum()))


def correlation(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Spearman's rho and its two-sided p, over the pairs that are defined."""
    pairs = np.column_stack([first, second]).astype(float)
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs) < 3 or (np.ptp(pairs, axis=0) == 0).any():
        return math.nan, math.nan
    rho, p = stats.spearmanr(pairs)
    if len(pairs) < FEWEST_FOR_T:  # the usual t approximation gives three patients in order a p of 0
        x, y = stats.rankdata(pairs, axis=0).T
        p = stats.permutation_test(
            (x,),
            lambda shuffled, axis: shuffled @ y,
            permutation_type="pairings",
            vectorized=True,
            n_resamples=PERMUTATIONS,
            rng=0,
        ).pvalue
    return float(rho), float(p)


def false_discovery(p: ArrayLike) -> np.ndarray:
    """Benjamini and Hochberg's q, in the shape of `p`. A test that wasn't made is NaN and doesn't count."""
    q = np.array(p, float)
    made = np.isfinite(q)
    if made.any():
        q[made] = stats.false_discovery_control(q[made])
    return q
