"""Morisita-Horn scores, from counts per region along the last axis."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lobule.evaluation.ratios import ratio

DRAWS = 200


def morisita_horn(lymphocytes: ArrayLike, epithelial: ArrayLike) -> np.ndarray:
    """1 where both are spread alike over the regions, 0 where they share none, and NaN if either is absent."""
    p, q = (ratio(counts, counts.sum(-1, keepdims=True)) for counts in _floats(lymphocytes, epithelial))
    return _overlap(p, q)


def authors_code(lymphocytes: ArrayLike, epithelial: ArrayLike) -> float:
    """UNMaSk's scripts take shares within each region. That measures abundance, and is given only to compare."""
    counts = np.stack(_floats(lymphocytes, epithelial))
    counts = counts[:, counts.any(axis=0)]
    return float(_overlap(*counts / counts.sum(axis=0)))


def corrected(lymphocytes: ArrayLike, epithelial: ArrayLike) -> float:
    """Morisita's own index. It pairs no cell with itself, so few cells make it noisy but don't lower it."""
    first, second = _floats(lymphocytes, epithelial)
    alike = sum(ratio(counts @ (counts - 1), counts.sum() * (counts.sum() - 1)) for counts in (first, second))
    return float(ratio(2 * first @ second, alike * first.sum() * second.sum()))


def per_region(lymphocytes: np.ndarray, epithelial: np.ndarray) -> float:
    """Lymphocytes for each region that holds epithelium. The score's shortfall depends on this, not on the total."""
    return lymphocytes.sum() / np.count_nonzero(epithelial)


def count_matched(
    lymphocytes: np.ndarray, epithelial: np.ndarray, wanted_per_region: float, seed: int
) -> float:
    """The mean score once lymphocytes are thinned at random. NaN if there are too few."""
    kept = round(wanted_per_region * np.count_nonzero(epithelial))
    if kept > lymphocytes.sum():
        return math.nan
    thinned = np.random.default_rng(seed).multivariate_hypergeometric(lymphocytes, kept, DRAWS)
    return float(morisita_horn(thinned, epithelial).mean())


def _floats(*counts: ArrayLike) -> list[np.ndarray]:
    return [np.asarray(each, float) for each in counts]


def _overlap(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return ratio(2 * (p * q).sum(-1), (p**2).sum(-1) + (q**2).sum(-1))
