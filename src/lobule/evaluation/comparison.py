"""Paired differences between two fitted models, or between two recipes over several seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from lobule.evaluation.estimates import (
    ROUNDING,
    Estimate,
    Jackknife,
    interval,
    jackknife,
    less,
    metric_range,
    summed,
)
from lobule.evaluation.tallies import Counts, Scorer, Tallies

# Up to 14 patients that is every way of swapping them, and the test is exact.
SWAPS, SWAPS_AT_ONCE = 2**13, 2**9


def permutation_p(
    first: Tallies, second: Tallies, scorer: Scorer, changes: Mapping[str, Jackknife]
) -> dict[str, float]:
    """Each metric's two-sided p-value, from swapping patients between two models' results."""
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


# Paired differences between two fitted models, or between two recipes that were each trained with several seeds.

FEWEST_SEEDS = 3
LEVEL = 0.05


class Difference(NamedTuple):
    """A metric for two models, and `change`, the second less the first. NaN marks what is undefined."""

    first: float
    second: float
    change: Estimate
    p: float
    patients: int
    """Those who bear on it. A patient who lacks a class says nothing of that class's metric."""


def compare_models(first: Tallies, second: Tallies, scorer: Scorer) -> dict[str, Difference]:
    """The differences between two fitted models on the same patients.

    They say whether the two would differ on new patients, not whether they would if trained again.
    """
    before, after = jackknife(first, scorer), jackknife(second, scorer)
    changes = {name: _less(after[name], before[name]) for name in before}
    p = permutation_p(first, second, scorer, changes)
    return {
        name: Difference(
            before[name].value,
            after[name].value,
            interval(change.value, change.variance, change.freedom, _bounds(name)),
            p[name],
            len(change.informative),
        )
        for name, change in changes.items()
    }


def compare_recipes(
    first: Sequence[Tallies], second: Sequence[Tallies], scorer: Scorer
) -> dict[str, Difference]:
    """The differences between two recipes. Each side has one `Tallies` for each seed, all of the same patients."""
    before, after = ([jackknife(tallies, scorer) for tallies in side] for side in (first, second))
    return {
        name: _between_recipes(name, [seed[name] for seed in before], [seed[name] for seed in after])
        for name in before[0]
    }


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's correction for several tests. An undefined p-value stays so, and is not counted as a test."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def _between_recipes(name: str, first: list[Jackknife], second: list[Jackknife]) -> Difference:
    """Seeds are to a recipe what readers are to an imaging method in Obuchowski and Rockette's analysis."""
    sides = first, second
    before, after = map(_mean, sides)
    change = _less(after, before)
    of_seeds = [np.var([seed.value for seed in side], ddof=1) / len(side) for side in sides]
    # How one seed happens to treat one patient shows in both spreads, and must be counted once.
    in_both = sum(
        sum(_less(seed, mean).variance for seed in side) / (len(side) * (len(side) - 1))
        for side, mean in zip(sides, (before, after), strict=True)
    )
    of_patients = np.maximum(change.variance - in_both, 0)
    variance = float(sum(of_seeds) + of_patients)
    if variance > ROUNDING**2:
        # Satterthwaite's degrees of freedom.
        parts, freedoms = [*of_seeds, of_patients], [len(first) - 1, len(second) - 1, change.freedom]
        freedom = float(variance**2 / np.sum(np.square(parts) / freedoms))
        p = 2 * float(stdtr(freedom, -abs(change.value) / math.sqrt(variance)))
    else:
        freedom, p = change.freedom, 1.0 if abs(change.value) <= ROUNDING else math.nan
    limits = interval(change.value, variance, freedom, _bounds(name))
    return Difference(before.value, after.value, limits, p, len(change.informative))


def _mean(seeds: list[Jackknife]) -> Jackknife:
    values, without = zip(*seeds, strict=True)
    return Jackknife(float(np.mean(values)), np.mean(without, axis=0))


def _less(one: Jackknife, other: Jackknife) -> Jackknife:
    return Jackknife(one.value - other.value, one.without_each - other.without_each)


def _bounds(name: str) -> tuple[float, float]:
    lowest, highest = metric_range(name)
    return lowest - highest, highest - lowest
