"""Significance tests: rank tests, chi-squared tests and logistic regression, and their results in words.

Where there is nothing to test they return NaN, without an error or a warning.
"""

import math
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from lobule.evaluation import Estimate
from lobule.report.glossary import too_few, with_interval

ALPHA = 0.05
# The exact null distribution costs time that grows with the square of the larger group.
EXACT_SMALLER, EXACT_LARGER = 8, 200
EXACT_PAIRS = 50
PERMUTATIONS = 9999
FEWEST_FOR_T = 10
MOST_SIMULATED_CELLS = 500
LOGISTIC_COLUMNS = [
    "term",
    "unit",
    "patients",
    "odds_ratio",
    "low",
    "high",
    "p_wald",
    "p_likelihood_ratio",
    "note",
]
# In log odds. Only a coefficient that is running off to infinity is so uncertain.
LARGEST_STANDARD_ERROR = 30
PATIENTS_PER_TERM = 5
SEPARATED = "the groups are separated, so the odds ratio is unbounded"
REDUNDANT = "constant, or determined by the other terms"
CROWDED = f"under {PATIENTS_PER_TERM} patients of the smaller group per term, so p may be too small"


def rank_test(samples: Sequence[np.ndarray]) -> float:
    """The two-sided p of Wilcoxon's rank-sum test, or of the Kruskal-Wallis test for more than two samples."""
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
    """The two-sided p of Wilcoxon's signed-rank test. Missing differences are left out."""
    defined = np.asarray(differences, float)
    defined = defined[np.isfinite(defined)]
    if len(defined) < 2:
        return math.nan
    changed = defined[defined != 0]
    if len(changed) > EXACT_PAIRS:
        return float(stats.wilcoxon(changed, method="asymptotic", correction=True).pvalue)
    # SciPy's exact method is wrong for ties, and its permutations take seconds. So count the sums of
    # ranks here, doubled so that tied ranks are whole numbers too.
    ranks = (2 * stats.rankdata(np.abs(changed))).astype(int)
    null = np.ones(1)
    for rank in ranks:
        null = (np.pad(null, (0, rank)) + np.pad(null, (rank, 0))) / 2
    smaller = min(ranks[changed > 0].sum(), ranks[changed < 0].sum())
    return float(min(1, 2 * null[: smaller + 1].sum()))


def correlation(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Spearman's rho and its two-sided p. Pairs with a missing value are left out."""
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
    """Benjamini-Hochberg q-values, in the shape of `p`. A NaN stays NaN and doesn't count as a test."""
    q = np.array(p, float)
    made = np.isfinite(q)
    if made.any():
        q[made] = stats.false_discovery_control(q[made])
    return q


def association_p(categories: pd.Series, values: pd.Series) -> float:
    """Whether values differ between categories of patients: the p of a rank test for numbers, or else chi-squared."""
    if pd.api.types.is_numeric_dtype(values):
        return rank_test([own.to_numpy(float) for _, own in values.dropna().groupby(categories)])
    observed = pd.crosstab(categories.astype(object), values.astype(object)).to_numpy()
    if min(observed.shape) < 2:
        return math.nan
    # Small counts are the rule here, and the chi-squared approximation fails on them.
    simulated = stats.MonteCarloMethod(n_resamples=PERMUTATIONS, rng=np.random.default_rng(0))
    method = simulated if observed.size <= MOST_SIMULATED_CELLS else None
    return float(stats.chi2_contingency(observed, correction=False, method=method).pvalue)


def p_text(p: float) -> str:
    """A p-value as a sentence gives it."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def chance_sentence(measure: str, sides: str, auc: Estimate, p: float, sizes: Sequence[int]) -> str:
    """The finding of a cross-validated classifier, with `sides` such as "high from low risk"."""
    if math.isnan(p) or math.comb(sum(sizes), sizes[0]) <= 1 / ALPHA:
        return too_few(sum(sizes), f"whether {measure} separates {sides}")
    claim = (
        f"{measure} separates {sides}"
        if p < ALPHA
        else f"there is no clear sign that {measure} separates {sides}"
    )
    return (
        f"{claim[0].upper()}{claim[1:]}: the AUC is {with_interval(auc)} in {sum(sizes)} patients, "
        f"and {p_text(p)} against chance."
    )


def stratified_rank_test(values: pd.Series, in_second: pd.Series, strata: pd.Series) -> float:
    """The p of van Elteren's test of two groups, which ranks patients only within their own stratum.

    Each argument has a value per patient. `in_second` is true for the patients of the second group.
    """
    excess = variance = 0.0
    for _, part in values.dropna().groupby(strata):
        size, second = len(part), in_second[part.index].to_numpy(bool)
        if 0 < second.sum() < size:
            scores = stats.rankdata(part) / (size + 1) - 0.5
            excess += scores[second].sum()
            variance += second.sum() * (size - second.sum()) / size * scores.var(ddof=1)
    return float(2 * stats.norm.sf(abs(excess) / math.sqrt(variance))) if variance else math.nan


def logistic_model(outcome: pd.Series, predictors: pd.DataFrame) -> pd.DataFrame:
    """Fit a logistic regression to a row per patient, and return a row per term.

    The first predictor is the one in question, and patients who lack any predictor are left out. `unit` says what an
    odds ratio compares: a category with the first, the higher of two numbers with the lower, or a rise of one standard
    deviation in any other number.
    """
    complete = predictors.dropna()
    events = outcome[complete.index].astype(float)
    columns, units = zip(*(model_terms(complete[name]) for name in complete), strict=True)
    terms = pd.concat(columns, axis="columns")
    design = np.column_stack([np.ones(len(terms)), terms])
    if events.nunique() < 2 or len(terms) <= design.shape[1]:
        return pd.DataFrame(
            {"term": terms.columns, "patients": len(terms), "note": "too few patients"}
        ).reindex(columns=LOGISTIC_COLUMNS)
    crowded = events.value_counts().min() < PATIENTS_PER_TERM * terms.shape[1]
    full, rank, rows = _fit(events, design), np.linalg.matrix_rank(design), []
    for position, (term, unit) in enumerate(zip(terms, chain(*units), strict=True), 1):
        row = {"term": term, "unit": unit, "patients": len(terms), "note": REDUNDANT}
        others = np.delete(design, position, axis=1)
        if np.linalg.matrix_rank(others) < rank:
            gain = _fit(events, others).deviance - full.deviance
            bounded = full.bse[position] < LARGEST_STANDARD_ERROR
            notes = [note for note, applies in ((SEPARATED, not bounded), (CROWDED, crowded)) if applies]
            row |= {"p_likelihood_ratio": stats.chi2.sf(gain, 1), "note": "; ".join(notes)}
            if not bounded and position > 1:
                del row["p_likelihood_ratio"]  # Any column at all can tip nearly separated groups apart.
            if bounded:
                odds = np.exp([full.params[position], *full.conf_int()[position]])
                row |= zip(
                    ("odds_ratio", "low", "high", "p_wald"), (*odds, full.pvalues[position]), strict=True
                )
        rows.append(row)
    return pd.DataFrame(rows, columns=LOGISTIC_COLUMNS)


def model_terms(column: pd.Series) -> tuple[pd.DataFrame, list[str]]:
    """A predictor's columns of the design matrix, and the unit of each one's odds ratio."""
    levels = column.drop_duplicates().sort_values().tolist()
    if not pd.api.types.is_numeric_dtype(column):
        indicators = {f"{column.name}={level}": column == level for level in levels[1:]}
        return pd.DataFrame(indicators, column.index, dtype=float), [
            f"{level} v {levels[0]}" for level in levels[1:]
        ]
    if len(levels) > 2:
        return ((column - column.mean()) / column.std()).to_frame(), [f"per SD of {column.std():.3g}"]
    # Yes and no are often written as 1 and 0, and nobody has a standard deviation more of them.
    return (column > column.min()).astype(float).to_frame(), [
        " v ".join(f"{level:g}" for level in levels[::-1])
    ]


def _fit(events: pd.Series, design: np.ndarray) -> Any:
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    with warnings.catch_warnings(action="ignore"):  # about separation, which the caller finds term by term
        return GLM(events.to_numpy(), design, Binomial()).fit()
