"""Metrics with 95% intervals over patients, and the files and tables that hold them."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import stdtrit

from lobule.evaluation.metrics import mean_of_defined, ratio
from lobule.evaluation.patients import PER_PATIENT, agreement, patient_means
from lobule.evaluation.tallies import Counts, Metrics, Scorer, Tallies
from lobule.files import write_json

CONFIDENCE = 0.95
# By the start of a metric's name. All others are shares.
RANGES = {
    **dict.fromkeys(("kappa", "correlation", "icc_"), (-1.0, 1.0)),
    **dict.fromkeys(("count_error", "hd95", "mae", "rmse"), (0.0, math.inf)),
    "r2": (-math.inf, 1.0),
    **dict.fromkeys(("bias_", "lower_limit_", "upper_limit_"), (-math.inf, math.inf)),
    **dict.fromkeys(("calibration_slope", "calibration_intercept"), (-math.inf, math.inf)),
}
LOWER_IS_BETTER = (
    "count_error",
    "calibration_error",
    "brier",
    "fpr",
    "fnr",
    "hd95",
    "split_rate",
    "merge_rate",
    "mae",
    "rmse",
)
# Subtracting a patient's area-weighted counts from a total leaves this much rounding, relative to the total.
ROUNDING = 1e-12
LARGEST_LOG_MARGIN = math.log(100)
# With this, a far limit misses about one time in forty in the cohorts of twelve that benchmarks/intervals.py draws.
MOST_FREEDOM_DIVISOR = 3
# Below this, Student's t grows too fast: from 3.2 to 12.7.
LEAST_FREEDOM = 3


class Estimate(NamedTuple):
    """A metric's value with its 95% interval. None marks what is undefined."""

    value: float | None
    low: float | None
    high: float | None

    @property
    def text(self) -> str:
        if self.value is None:
            return "undefined"
        return f"{self.value:.3f}" + ("" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})")


class Jackknife(NamedTuple):
    """A value, and what it becomes without each patient in turn."""

    value: float
    without_each: np.ndarray

    @property
    def informative(self) -> np.ndarray:
        """Patients who lack a class say nothing of it, and must not lend it degrees of freedom."""
        moved = self.without_each[np.abs(self.without_each - self.value) > ROUNDING]
        return moved if len(moved) >= 2 else self.without_each

    @property
    def freedom(self) -> int:
        return len(self.informative) - 1

    @property
    def variance(self) -> float:
        if len(self.without_each) < 2 or np.isnan(self.without_each).any():
            return math.nan
        return float(self.freedom * self.informative.var())


def estimate(tallies: Tallies, scorer: Scorer) -> dict[str, Estimate]:
    """Each of a scorer's metrics over all the patients, with its 95% interval."""
    behind = cache(partial(_patients_behind, tallies, scorer))

    def patients_behind(name: str) -> int:
        return behind().get(name.replace(PER_PATIENT, ""), len(np.unique(tallies.patients)))

    found = {
        name: metric_interval(each, metric_range(name), partial(patients_behind, name))
        for name, each in jackknife(tallies, scorer).items()
    }
    for name, (below, above) in scorer.allowances(counts_by_patient(tallies)).items():
        (value, low, high), (lowest, highest) = found[name], metric_range(name)
        if low is not None and high is not None:
            found[name] = Estimate(value, max(lowest, low - float(below)), min(highest, high + float(above)))
    return found


def metric_interval(found: Jackknife, bounds: tuple[float, float], patients: Callable[[], int]) -> Estimate:
    """`bounded_interval` for a jackknife's variance."""
    return bounded_interval(found.value, found.variance, found.freedom, bounds, patients)


def bounded_interval(
    value: float, variance: float, freedom: float, bounds: tuple[float, float], patients: Callable[[], int]
) -> Estimate:
    """An interval that leans away from the nearer bound: Wilson's between two, and on a log scale beside one.

    `patients` counts those on whom the metric rests. It is called only for a score that has no spread.
    """
    lowest, highest = bounds
    nearer = min(bounds, key=lambda bound: abs(value - bound))
    if math.isnan(value + variance) or math.isinf(nearer):
        return interval(value, variance, freedom, bounds)
    if math.isinf(highest - lowest):
        # Capped, since two or three patients would otherwise give astronomical limits.
        gap = value - nearer
        margin = min(_t(freedom) * math.sqrt(variance) / max(abs(gap), ROUNDING), LARGEST_LOG_MARGIN)
        return Estimate(value, *sorted(nearer + gap * math.exp(step) for step in (-margin, margin)))
    share = (value - lowest) / (highest - lowest)
    if min(share, 1 - share, math.sqrt(variance)) <= ROUNDING:
        # A perfect score, or one that all patients share, has no spread to go by. All that is known is that so many
        # patients agreed, and that some share of others might score anything.
        others = 1 - _wilson(1, patients(), max(1, patients() - 1))[0]
        low, high = (value + others * (bound - value) for bound in bounds)
        return Estimate(value, min(low, value), max(high, value))
    size = share * (1 - share) * (highest - lowest) ** 2 / variance
    # Where patients have many cases each, a few hard patients hold most of the errors. A cohort that happens to lack
    # them looks both better and surer than it should, so the far limit gets fewer degrees of freedom.
    cases_each = size / (freedom + 1)
    fewer = max(freedom / min(max(cases_each, 1), MOST_FREEDOM_DIVISOR), min(freedom, LEAST_FREEDOM))
    low, high = (
        lowest + (highest - lowest) * _wilson(share, size, freedom if bound == nearer else fewer)[side]
        for side, bound in enumerate(bounds)
    )
    return Estimate(value, min(low, value), max(high, value))


def _wilson(share: float, size: float, freedom: float) -> tuple[float, float]:
    """Wilson's interval for a share of `size` independent cases, with Student's t.

    Far from 0 and 1 it is the value plus and minus t standard errors. Near them it leans away, as it must.
    """
    share, lean = min(max(share, 0), 1), _t(freedom) ** 2 / size
    margin = math.sqrt(lean * share * (1 - share) + lean**2 / 4)
    return max(0, (share + lean / 2 - margin) / (1 + lean)), min(1, (share + lean / 2 + margin) / (1 + lean))


@lru_cache
def _t(freedom: float) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _patients_behind(tallies: Tallies, scorer: Scorer) -> dict[str, int]:
    """For each metric, how many patients define it on their own.

    One that spans the classes, or that no single patient has, rests on no more patients than the rarest class.
    """
    alone = values_by(tallies, scorer, tallies.patients)
    counts = {name: int(np.isfinite(values).sum()) for name, values in alone.items()}
    everyone = len(np.unique(tallies.patients))
    of_classes = [count for name, count in counts.items() if count and name.startswith(("recall/", "tpr/"))]
    rarest = min(of_classes, default=everyone)
    spans_classes = ("auc", "kappa", "balanced_accuracy", "f1_macro")
    return {name: rarest if name.startswith(spans_classes) or not n else n for name, n in counts.items()}


def jackknife(tallies: Tallies, scorer: Scorer) -> dict[str, Jackknife]:
    """Each metric with every patient left out in turn, in the order of `np.unique`."""
    patients, patient_of_row = np.unique(tallies.patients, return_inverse=True)
    everyone = values_by(tallies, scorer, np.zeros(len(patient_of_row), int))
    by_patient = summed(tallies.counts, patient_of_row)
    without = _without_each_patient(tallies, scorer, by_patient, patient_of_row, len(patients))
    from_sums = {name: Jackknife(float(everyone[name][0]), without[name]) for name in everyone}
    means = patient_means(scorer.pooled(by_patient), scorer.patient_means) if scorer.patient_means else {}
    others = means | agreement(scorer.measures(by_patient)) | scorer.jointly(tallies)
    return from_sums | {name: Jackknife(*found) for name, found in others.items()}


def interval(value: float, variance: float, freedom: float, bounds: tuple[float, float]) -> Estimate:
    """A value with Student's interval round it, cut to `bounds`."""
    if math.isnan(value):
        return Estimate(None, None, None)
    if math.isnan(variance):
        return Estimate(value, None, None)
    margin = _t(freedom) * math.sqrt(variance)
    return Estimate(value, max(bounds[0], value - margin), min(bounds[1], value + margin))


def metric_range(name: str) -> tuple[float, float]:
    """The lowest and the highest value that a metric can take."""
    return next((span for prefix, span in RANGES.items() if name.startswith(prefix)), (0.0, 1.0))


def is_better_lower(name: str) -> bool:
    """Whether a metric counts errors."""
    return name.startswith(LOWER_IS_BETTER)


def values_by(tallies: Tallies, scorer: Scorer, keys: np.ndarray) -> Metrics:
    """Each metric for each group of rows that share a key, in the order of `np.unique(keys)`."""
    groups, group_of_row = np.unique(keys, return_inverse=True)
    fold_of_row = np.unique(tallies.folds, return_inverse=True)[1]
    cells, cell_of_row = np.unique(np.column_stack([group_of_row, fold_of_row]), axis=0, return_inverse=True)
    metrics = scorer.pooled(summed(tallies.counts, group_of_row))
    averaged = {
        name: ratio(*(np.bincount(cells[:, 0], part, len(groups)) for part in parts))
        for name, parts in _weighted(scorer, summed(tallies.counts, cell_of_row)).items()
    }
    return metrics | _with_class_means(averaged)


def _without_each_patient(
    tallies: Tallies, scorer: Scorer, by_patient: Counts, patient_of_row: np.ndarray, size: int
) -> Metrics:
    metrics = scorer.pooled({name: less(count.sum(axis=0), count) for name, count in by_patient.items()})

    fold_of_row = np.unique(tallies.folds, return_inverse=True)[1]
    by_fold = summed(tallies.counts, fold_of_row)
    reduced = {name: less(by_fold[name][fold_of_row], count) for name, count in tallies.counts.items()}
    whole_folds, averaged = _weighted(scorer, by_fold), {}
    for name, parts in _weighted(scorer, reduced).items():
        # Leaving a patient out changes only the folds that hold them.
        total, weight = (
            less(
                before.sum() + np.bincount(patient_of_row, after, size),
                np.bincount(patient_of_row, before[fold_of_row], size),
            )
            for before, after in zip(whole_folds[name], parts, strict=True)
        )
        averaged[name] = ratio(total, weight)
    return metrics | _with_class_means(averaged)


def _weighted(scorer: Scorer, counts: Counts) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each metric that is computed within folds, its values times their weights, and the weights."""
    weights, parts = scorer.fold_weights(counts), {}
    for name, values in scorer.within_folds(counts).items():
        weight = np.where(np.isfinite(values), weights.get(name, 1.0), 0.0)
        parts[name] = np.nan_to_num(values) * weight, weight
    return parts


def _with_class_means(metrics: Metrics) -> Metrics:
    by_class = {
        name: [values for key, values in metrics.items() if key.startswith(f"{name}/")] for name in metrics
    }
    means = {
        name: mean_of_defined(np.stack(each, axis=-1))
        for name, each in by_class.items()
        if each and "/" not in name
    }
    return metrics | means


def summed(counts: Counts, group_of_row: np.ndarray) -> Counts:
    """The counts of each group of rows, added up. Groups are numbered from 0."""
    rows = len(group_of_row)
    membership = sparse.csr_array((np.ones(rows), (group_of_row, np.arange(rows))))
    return {
        name: (membership @ count.reshape(rows, -1)).reshape(-1, *count.shape[1:])
        for name, count in counts.items()
    }


def counts_by_patient(tallies: Tallies) -> Counts:
    """Each patient's counts, added up over repeats, in the order of `np.unique`."""
    return summed(tallies.counts, np.unique(tallies.patients, return_inverse=True)[1])


def less(total: np.ndarray, part: np.ndarray) -> np.ndarray:
    """`total - part`, with what is only rounding set to zero."""
    rest = total - part
    return np.where(rest > total * ROUNDING, rest, 0.0)


# Metrics as users get them.


def write_metrics(path: Path, metrics: dict[str, Estimate]) -> None:
    """Write metrics.json."""
    write_json(path, {name: metric._asdict() for name, metric in metrics.items()})


def fold_table(by_fold: dict[str, dict[str, Estimate]]) -> pd.DataFrame:
    """A row for each fold and metric."""
    rows = [(fold, name, *metric) for fold, each in by_fold.items() for name, metric in each.items()]
    return pd.DataFrame(rows, columns=["fold", "metric", *Estimate._fields])


def by_patient(tallies: Tallies, scorer: Scorer) -> pd.DataFrame:
    """A row for each patient, with their fold and every metric."""
    table = pd.DataFrame(
        {"patient_id": np.unique(tallies.patients), **values_by(tallies, scorer, tallies.patients)}
    )
    folds = pd.Series(tallies.folds).groupby(tallies.patients).agg(" ".join)
    table.insert(1, "fold", table["patient_id"].map(folds))
    return table


def flat_metrics(metrics: dict[str, Estimate]) -> dict[str, float | None]:
    """`dice/duct` with `dice_low/duct` and `dice_high/duct`."""
    flat = {}
    for name, metric in metrics.items():
        base, slash, label = name.partition("/")
        for suffix, value in (("", metric.value), ("_low", metric.low), ("_high", metric.high)):
            flat[base + suffix + slash + label] = value
    return flat
