"""Paired differences between two fitted models, or between two recipes that were each trained with several seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from lobule.evaluation.estimates import ROUNDING, Estimate, Jackknife, interval, jackknife, metric_range
from lobule.evaluation.permutation import permutation_p
from lobule.evaluation.tallies import Scorer, Tallies

FEWEST_SEEDS = 3
LEVEL = 0.05


class Difference(NamedTuple):
    """`change` is the second less the first. NaN marks what is undefined."""

    first: float
    second: float
    change: Estimate
    p: float


def compare_models(first: Tallies, second: Tallies, scorer: Scorer) -> dict[str, Difference]:
    """Of the same patients. This says whether the two would differ on new patients, not if trained again."""
    before, after = jackknife(first, scorer), jackknife(second, scorer)
    changes = {name: _less(after[name], before[name]) for name in before}
    p = permutation_p(first, second, scorer, changes)
    return {
        name: Difference(
            before[name].value,
            after[name].value,
            interval(change.value, change.variance, change.freedom, _bounds(name)),
            p[name],
        )
        for name, change in changes.items()
    }


def compare_recipes(
    first: Sequence[Tallies], second: Sequence[Tallies], scorer: Scorer
) -> dict[str, Difference]:
    """Each side has one `Tallies` for each seed, all of the same patients."""
    before, after = ([jackknife(tallies, scorer) for tallies in side] for side in (first, second))
    return {
        name: _between_recipes(name, [seed[name] for seed in before], [seed[name] for seed in after])
        for name in before[0]
    }


def holm(p: np.ndarray) -> np.ndarray:
    """An undefined p-value stays so, and is not counted as a test."""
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
    return Difference(before.value, after.value, interval(change.value, variance, freedom, _bounds(name)), p)


def _mean(seeds: list[Jackknife]) -> Jackknife:
    values, without = zip(*seeds, strict=True)
    return Jackknife(float(np.mean(values)), np.mean(without, axis=0))


def _less(one: Jackknife, other: Jackknife) -> Jackknife:
    return Jackknife(one.value - other.value, one.without_each - other.without_each)


def _bounds(name: str) -> tuple[float, float]:
    lowest, highest = metric_range(name)
    return lowest - highest, highest - lowest
