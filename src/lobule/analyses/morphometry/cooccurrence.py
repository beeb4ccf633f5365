"""Haralick's 13 statistics of many symmetric co-occurrence matrices at once."""

from functools import cache

import numpy as np
from scipy import sparse
from scipy.special import entr

from lobule.evaluation.ratios import ratio

NAMES = (
    *("contrast_energy", "contrast_inverse_moment", "contrast_average", "contrast_variance"),
    *("contrast_entropy", "intensity_average", "intensity_variance", "intensity_entropy"),
    *("entropy", "energy", "correlation", "information_1", "information_2"),
)
BATCH = 256


def pair_statistics(
    owner: np.ndarray, first: np.ndarray, second: np.ndarray, owners: int, levels: int, circular: bool = False
) -> np.ndarray:
    """(statistics, owners), from the two levels of each owner's pairs. NaN for an owner of none."""
    cells = levels**2
    keys = np.sort((owner.astype(np.int64) * levels + first) * levels + second)
    found = np.empty((len(NAMES), owners))
    for start in range(0, owners, BATCH):
        stop = min(start + BATCH, owners)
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
    def __init__(self, shares: np.ndarray, step: float) -> None:
        self.shares, self.values = shares, step * np.arange(shares.shape[1])
        self.mean = shares @ self.values
        self.variance = (shares * (self.values - self.mean[:, None]) ** 2).sum(axis=1)
        self.entropy = entr(shares).sum(axis=1)


@cache
def _projections(levels: int, circular: bool) -> list[tuple[sparse.csr_array, float]]:
    """From a matrix's cells to |i - j|, (i + j) / 2 and i, each with the step between its values."""
    cells = np.arange(levels**2)
    i, j = np.divmod(cells, levels)
    apart = np.minimum(abs(i - j), levels - abs(i - j)) if circular else abs(i - j)
    return [
        (sparse.csr_array((np.ones(len(cells)), (cells, target))), step)
        for target, step in ((apart, 1), (i + j, 0.5), (i, 1))
    ]
