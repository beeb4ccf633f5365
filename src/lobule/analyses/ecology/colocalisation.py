"""Scores of how closely lymphocytes follow the epithelium, from the counts of each in a slide's regions."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lobule.evaluation.metrics import ratio

THINNING_DRAWS = 200


def morisita_horn(lymphocytes: ArrayLike, epithelial: ArrayLike) -> np.ndarray:
    """The Morisita-Horn score of counts per region, along the last axis.

    It is 1 if both kinds of cell are spread alike over the regions, 0 if they share no region, and NaN if either is
    absent.
    """
    p, q = (ratio(counts, counts.sum(-1, keepdims=True)) for counts in _floats(lymphocytes, epithelial))
    return _overlap(p, q)


def authors_code_score(lymphocytes: ArrayLike, epithelial: ArrayLike) -> float:
    """The score as UNMaSk's scripts compute it, from shares within each region.

    That measures abundance rather than colocalisation, so it is given only for comparison.
    """
    counts = np.stack(_floats(lymphocytes, epithelial))
    counts = counts[:, counts.any(axis=0)]
    return float(_overlap(*counts / counts.sum(axis=0)))


def morisita_index(lymphocytes: ArrayLike, epithelial: ArrayLike) -> float:
    """Morisita's original index. It pairs no cell with itself, so having few cells makes it noisy but not low."""
    first, second = _floats(lymphocytes, epithelial)
    alike = sum(ratio(counts @ (counts - 1), counts.sum() * (counts.sum() - 1)) for counts in (first, second))
    return float(ratio(2 * first @ second, alike * first.sum() * second.sum()))


def lymphocytes_per_region(lymphocytes: np.ndarray, epithelial: np.ndarray) -> float:
    """The number of lymphocytes per region that holds epithelium.

    How far chance lowers the Morisita-Horn score depends on this, and not on the total.
    """
    return lymphocytes.sum() / np.count_nonzero(epithelial)


def count_matched(
    lymphocytes: np.ndarray, epithelial: np.ndarray, wanted_per_region: float, seed: int
) -> float:
    """The mean score after thinning lymphocytes at random to a number per region. NaN if there are too few."""
    kept = round(wanted_per_region * np.count_nonzero(epithelial))
    if kept > lymphocytes.sum():
        return math.nan
    thinned = np.random.default_rng(seed).multivariate_hypergeometric(lymphocytes, kept, THINNING_DRAWS)
    return float(morisita_horn(thinned, epithelial).mean())


def _floats(*counts: ArrayLike) -> list[np.ndarray]:
    return [np.asarray(each, float) for each in counts]


def _overlap(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return ratio(2 * (p * q).sum(-1), (p**2).sum(-1) + (q**2).sum(-1))
