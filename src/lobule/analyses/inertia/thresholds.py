"""The two-threshold rule: one quadrant of the plane is called normal, and the rest cancer."""

from dataclasses import dataclass
from itertools import product

import numpy as np

MOST_THRESHOLDS = 48
# Among equally good ways to widen the quadrant, the one that leans most on a single threshold wins.
TIE_BREAK = 1e-6


@dataclass(frozen=True)
class Quadrants:
    """Nested quadrants, each a point of the ROC curve. Quadrant s holds what is `signs * values <= limits[s]`."""

    signs: np.ndarray
    limits: np.ndarray

    def scores(self, values: np.ndarray) -> np.ndarray:
        """The first quadrant that holds each row. The higher, the more like cancer."""
        return (values[:, None] * self.signs <= self.limits).all(axis=2).argmax(axis=1)

    def best(self, values: np.ndarray, cancer: np.ndarray) -> int:
        """The quadrant with the highest sum of sensitivity and specificity. Of several, the middle one."""
        normal = self.scores(values)[:, None] <= np.arange(len(self.limits))
        gain = normal[~cancer].mean(axis=0) - normal[cancer].mean(axis=0)
        tied = np.flatnonzero(np.isclose(gain, gain.max()))
        return int(tied[len(tied) // 2])


def fit_quadrants(values: np.ndarray, cancer: np.ndarray) -> Quadrants:
    """The corner, and the order of moving the thresholds, that give these patients the highest AUC."""
    fits = [_widened(values, cancer, np.array(signs)) for signs in product((1, -1), repeat=2)]
    return max(fits, key=lambda fit: fit[0])[1]


def _widened(values: np.ndarray, cancer: np.ndarray, signs: np.ndarray) -> tuple[float, Quadrants]:
    """Dynamic programming over pairs of thresholds.

    A step gains the normal patients that it takes in times the cancers still outside, which sums to Mann-Whitney's U.
    """
    signed = (values * signs).T
    cuts = [_cuts(column) for column in signed]
    across, up = (column <= cut[:, None] for column, cut in zip(signed, cuts, strict=True))
    normals, cancers = (across[:, rows].astype(float) @ up[:, rows].T for rows in (~cancer, cancer))

    def gain(before: tuple[int, int], after: tuple[int, int]) -> float:
        outside = cancers[-1, -1] - (cancers[before] + cancers[after]) / 2
        lopsided = abs(after[0] / len(cuts[0]) - after[1] / len(cuts[1]))
        return (normals[after] - normals[before]) * outside + TIE_BREAK * lopsided

    best: dict[tuple[int, int], tuple[float, tuple[int, int]]] = {(0, 0): (0.0, (0, 0))}
    for i, j in list(np.ndindex(normals.shape))[1:]:
        steps = [step for step in ((i - 1, j), (i, j - 1)) if step in best]
        best[i, j] = max((best[step][0] + gain(step, (i, j)), step) for step in steps)
    path = [max(best)]
    while path[-1] != (0, 0):
        path.append(best[path[-1]][1])
    limits = np.array([(cuts[0][i], cuts[1][j]) for i, j in reversed(path)])
    return best[path[0]][0], Quadrants(signs, limits)


def _cuts(column: np.ndarray) -> np.ndarray:
    """Halfway between neighbouring values, from a threshold that none passes to one that all do."""
    distinct = np.unique(column)
    middles = (distinct[1:] + distinct[:-1]) / 2
    if len(middles) > MOST_THRESHOLDS:
        middles = middles[np.linspace(0, len(middles) - 1, MOST_THRESHOLDS).round().astype(int)]
    return np.array([-np.inf, *middles, np.inf])
