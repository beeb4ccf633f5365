"""Statistics of measurements. What is undefined is NaN, and is left out of the next statistic."""

from collections.abc import Callable, Sequence

import numpy as np

# Measurements by name. Those of a patient's slides are joined end to end before any is summarised.
Samples = dict[str, np.ndarray]
Features = dict[str, float]
SPREAD = ("mean", "sd", "min_max", "disorder")


def quotient(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else np.nan


def _sd(values: np.ndarray) -> float:
    if len(values) < 2:
        return np.nan
    # Scaled, a spread that is only rounding would pass for a feature, and could be ranked first.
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
    values = values[np.isfinite(values)].astype(float)
    return float(STATISTICS[name](values)) if len(values) else np.nan


def summarised(samples: Samples, quantities: Sequence[str], statistics: Sequence[str]) -> Features:
    return {f"{each}_{name}": statistic(name, samples[each]) for each in quantities for name in statistics}


def first_largest(values: np.ndarray, group: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The position of the largest value in each run of a sorted `group`; of near ties, the first."""
    largest = np.flatnonzero(values >= np.maximum.reduceat(values, starts)[group] - 1e-6)
    return largest[np.searchsorted(largest, starts)]
