"""Two-sided p-values from swapping patients between two models' results."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from lobule.evaluation.estimates import ROUNDING, Jackknife, less, summed
from lobule.evaluation.tallies import Counts, Scorer, Tallies

# Up to 14 patients that is every way of swapping them, and the test is exact.
SWAPS, SWAPS_AT_ONCE = 2**13, 2**9


def permutation_p(
    first: Tallies, second: Tallies, scorer: Scorer, changes: Mapping[str, Jackknife]
) -> dict[str, float]:
    swapped = _pooled_changes(_by_patient(first), _by_patient(second), scorer)
    return {
        name: _share_as_large(swapped[name] if name in swapped else _flipped(changes[name]))
        for name in changes
    }


def _pooled_changes(first: Counts, second: Counts, scorer: Scorer) -> dict[str, np.ndarray]:
    totals = {name: first[name].sum(axis=0) + second[name].sum(axis=0) for name in first}
    parts = []
    for swaps in _swaps(len(next(iter(first.values())))):
        mixed = {
            name: np.tensordot(1 - swaps, first[name], 1) + np.tensordot(swaps, second[name], 1)
            for name in first
        }
        before = scorer.pooled(mixed)
        after = scorer.pooled({name: less(totals[name], mixed[name]) for name in mixed})
        parts.append({name: after[name] - before[name] for name in before})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _flipped(change: Jackknife) -> np.ndarray:
    """Two models' scores must not be ranked together, so what is swapped is each patient's part in the change."""
    if math.isnan(change.variance):
        return np.array([math.nan])
    parts = change.value + change.freedom * (change.informative.mean() - change.informative)
    return np.concatenate([(1 - 2 * swaps) @ parts / len(parts) for swaps in _swaps(len(parts))])


def _swaps(patients: int) -> Iterator[np.ndarray]:
    """Rows of 0 and 1, the first of which swaps nobody. Swapping the others instead only changes the sign."""
    ways, random = 2 ** (patients - 1), np.random.default_rng(0)
    for start in range(0, min(ways, SWAPS), SWAPS_AT_ONCE):
        numbers = np.arange(start, min(start + SWAPS_AT_ONCE, ways))[:, None]
        if ways <= SWAPS:
            yield (numbers >> np.arange(patients) & 1).astype(float)
        else:
            yield random.integers(0, 2, (len(numbers), patients)) * (numbers > 0).astype(float)


def _share_as_large(changes: np.ndarray) -> float:
    if math.isnan(changes[0]):
        return math.nan
    return float(np.mean(np.abs(changes[np.isfinite(changes)]) >= abs(changes[0]) - ROUNDING))


def _by_patient(tallies: Tallies) -> Counts:
    """The mean over repeats, so that a run with more of them doesn't outweigh the other."""
    _, patient_of_row, repeats = np.unique(tallies.patients, return_inverse=True, return_counts=True)
    return {name: (count.T / repeats).T for name, count in summed(tallies.counts, patient_of_row).items()}
