"""The statistics that the feature families share: summaries of measurements, and Haralick's 13 statistics.

An undefined value is NaN, and is left out of any statistic that is taken of it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from scipy import sparse
from scipy.special import entr

from lobule.evaluation.metrics import ratio

# Measurements by name. Those of a patient's slides are joined end to end before any is summarised.
Samples = dict[str, np.ndarray]
Features = dict[str, float]
SPREAD_STATISTICS = ("mean", "sd", "min_max", "disorder")
HARALICK_NAMES = (
    *("contrast_energy", "contrast_inverse_moment", "contrast_average", "contrast_variance"),
    *("contrast_entropy", "intensity_average", "intensity_variance", "intensity_entropy"),
    *("entropy", "energy", "correlation", "information_1", "information_2"),
)
MATRICES_AT_ONCE = 256


def quotient(numerator: float, denominator: float) -> float:
    """A ratio that is NaN unless the denominator is positive."""
    return numerator / denominator if denominator > 0 else np.nan


def _sd(values: np.ndarray) -> float:
    if len(values) < 2:
        return np.nan
    # Once standardised, a spread that is only rounding error would look like a feature, and could be ranked first.
    return values.std(ddof=1) if np.ptp(values) > 1e-9 * np.abs(values).max() else 0.0


def _moment(values: np.ndarray, order: int) -> float:
    return np.mean(((values - values.mean()) / values.std()) ** order) if _sd(values) > 0 else np.nan


STATISTICS: dict[str, Callable] = {
    "mean": np.mean,
    "sd": _sd,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "range": np.ptp,
    "min_max": lambda values: quotient(np.abs(values).min(), np.abs(values).max()),
    "disorder": lambda values: quotient(_sd(values), _sd(values) + values.mean()),
    "skewness": lambda values: _moment(values, 3),
    "kurtosis": lambda values: _moment(values, 4),
}


def statistic(name: str, values: np.ndarray) -> float:
    """One of STATISTICS, over the finite values. NaN if there are none."""
    values = values[np.isfinite(values)].astype(float)
    return float(STATISTICS[name](values)) if len(values) else np.nan


def summarise(samples: Samples, quantities: Sequence[str], statistics: Sequence[str]) -> Features:
    """Each statistic of each quantity, as features that are named QUANTITY_STATISTIC."""
    return {f"{each}_{name}": statistic(name, samples[each]) for each in quantities for name in statistics}


def first_largest(values: np.ndarray, group: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The position of the largest value in each group. Of nearly equal values, the first is taken.

    `group` is sorted, and `starts` has the position at which each group begins.
    """
    largest = np.flatnonzero(values >= np.maximum.reduceat(values, starts)[group] - 1e-6)
    return largest[np.searchsorted(largest, starts)]


def haralick_statistics(
    owner: np.ndarray, first: np.ndarray, second: np.ndarray, owners: int, levels: int, circular: bool = False
) -> np.ndarray:
    """Haralick's statistics of many symmetric co-occurrence matrices, in the shape (statistic, matrix).

    A matrix without pairs gets NaN.

    Args:
        owner: The matrix that each pair is counted in.
        first: The level of each pair's first member.
        second: The level of each pair's second member.
        owners: The number of matrices.
        levels: The number of levels.
        circular: Whether the last level is next to the first, as with angles.
    """
    cells = levels**2
    keys = np.sort((owner.astype(np.int64) * levels + first) * levels + second)
    found = np.empty((len(HARALICK_NAMES), owners))
    for start in range(0, owners, MATRICES_AT_ONCE):
        stop = min(start + MATRICES_AT_ONCE, owners)
        batch = keys[slice(*np.searchsorted(keys, [start * cells, stop * cells]))] - start * cells
        counts = np.bincount(batch, minlength=(stop - start) * cells).reshape(-1, levels, levels)
        found[:, start:stop] = _statistics(counts + counts.swapaxes(1, 2), circular)
    return found


def _statistics(counts: np.ndarray, circular: bool) -> np.ndarray:
    levels, totals = counts.shape[1], counts.sum(axis=(1, 2))
    # Most cells of a nucleus's matrix are empty.
    matrix = sparse.csr_array(counts.reshape(len(counts), -1) / np.maximum(totals, 1)[:, None])
    contrast, intensity, single = (
        _Distribution((matrix @ projection).toarray(), step)
        for projection, step in _projections(levels, circular)
    )
    entropy = sparse.csr_array((entr(matrix.data), matrix.indices, matrix.indptr), matrix.shape).sum(axis=1)
    shared = np.maximum(2 * single.entropy - entropy, 0)
    varies = (single.shares > 0).sum(axis=1) > 1
    found = [
        contrast.shares @ contrast.values**2,
        contrast.shares @ (1 / (1 + contrast.values**2)),
        *(contrast.mean, contrast.variance, contrast.entropy),
        *(intensity.mean, intensity.variance, intensity.entropy),
        entropy,
        matrix.power(2).sum(axis=1),
        # The variance of (i + j) / 2 is half that of i plus half the covariance.
        ratio(2 * intensity.variance - single.variance, single.variance * varies),
        ratio(-shared, single.entropy * varies),
        np.sqrt(-np.expm1(-2 * shared)),
    ]
    return np.where(totals > 0, found, np.nan)


class _Distribution:
    """A discrete distribution for each matrix, over the values 0, step, 2 × step and so on."""

    def __init__(self, shares: np.ndarray, step: float) -> None:
        self.shares, self.values = shares, step * np.arange(shares.shape[1])
        self.mean = shares @ self.values
        self.variance = (shares * (self.values - self.mean[:, None]) ** 2).sum(axis=1)
        self.entropy = entr(shares).sum(axis=1)


@cache
def _projections(levels: int, circular: bool) -> list[tuple[sparse.csr_array, float]]:
    """Sparse maps from a matrix's cells to |i - j|, (i + j) / 2 and i, each with the step between its values."""
    cells = np.arange(levels**2)
    i, j = np.divmod(cells, levels)
    apart = np.minimum(abs(i - j), levels - abs(i - j)) if circular else abs(i - j)
    return [
        (sparse.csr_array((np.ones(len(cells)), (cells, target))), step)
        for target, step in ((apart, 1), (i + j, 0.5), (i, 1))
    ]
