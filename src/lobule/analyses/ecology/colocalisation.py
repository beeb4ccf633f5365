"""Scores of how closely lymphocytes follow the epithelium.

The paper's Morisita-Horn score compares counts of cells in a slide's regions. Its value under chance changes with the
numbers of regions and of cells, so groups that differ only in those differ in the score. Proximity is 0.5 under
chance on every slide, and is the score on which groups are tested.
"""

import math

import numpy as np
import shapely
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from lobule.analyses.ecology.habitat import is_within
from lobule.evaluation.metrics import ratio

THINNING_DRAWS = 200
# Distances to a duct are measured to points this far apart along its outline.
OUTLINE_STEP_UM = 5.0
# Where ducts aren't outlined, whatever is this near to an epithelial cell is taken to be inside epithelium.
EPITHELIAL_CELL_RADIUS_UM = 10.0


def proximity(lymphocyte_distances: np.ndarray, stroma_distances: np.ndarray) -> float:
    """The probability that a lymphocyte is nearer to the epithelium than a random point of the slide's stroma is.

    If lymphocytes take no notice of the epithelium, its expected value is 0.5, however many ducts and cells there are
    and however much the lymphocytes cluster. It is NaN if there are no lymphocytes or no stroma.

    Args:
        lymphocyte_distances: Each lymphocyte's distance to the epithelium.
        stroma_distances: The same for evenly spread points of the tissue. In both, NaN marks a place inside the
            epithelium. Those are left out, since few lymphocytes can enter it.
    """
    cells, stroma = (np.sort(each[np.isfinite(each)]) for each in (lymphocyte_distances, stroma_distances))
    if not len(cells) or not len(stroma):
        return math.nan
    nearer = (np.searchsorted(stroma, cells, "left") + np.searchsorted(stroma, cells, "right")) / 2
    return float(1 - nearer.mean() / len(stroma))


def distances_to_ducts(ducts: np.ndarray, xy: np.ndarray, mpp: float) -> np.ndarray:
    """Microns from each position to the nearest duct's edge, and NaN inside a duct. `xy` must be sorted by x."""
    edges = shapely.get_coordinates(shapely.segmentize(ducts, OUTLINE_STEP_UM / mpp))
    distances, outside = np.full(len(xy), np.nan), ~is_within(ducts, xy)
    distances[outside] = KDTree(edges).query(xy[outside])[0] * mpp
    return distances


def distances_to_cells(epithelial: np.ndarray, xy: np.ndarray, mpp: float) -> np.ndarray:
    """Microns from each position to the nearest epithelial cell, and NaN among those cells."""
    distances = KDTree(epithelial).query(xy)[0] * mpp
    return np.where(distances > EPITHELIAL_CELL_RADIUS_UM, distances, np.nan)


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
