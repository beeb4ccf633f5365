"""Scores for predicted times to an event: the C-index, and the AUC, Brier score and calibration at a horizon.

These rest on pairs of patients and on everyone's censoring, so no sum of counts gives them. A patient's tallies are
therefore their outcome and prediction, and each metric works out its own values without each patient.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from lobule.evaluation.metrics import ratio
from lobule.evaluation.tallies import Counts, Metrics, Scorer, Tallies

METRICS = ("c_index", "auc", "brier", "calibration_slope", "calibration_intercept")
# A single miss at a probability of 0 or 1 would decide the calibration slope.
LEAST_PROBABILITY = 0.001
NEWTON_STEPS = 30

# A metric's value, and its value without each patient.
LeftOut = tuple[float, np.ndarray]


def survival_tallies(
    fold: str,
    patients: Iterable[str],
    time: ArrayLike,
    event: ArrayLike,
    risk: ArrayLike,
    probability: ArrayLike,
) -> Tallies:
    """The tallies of one fold. A patient with several rows gets the mean of their predictions.

    Args:
        risk: Any score that is higher for an earlier event.
        probability: That of an event by the horizon.
    """
    columns = {"time": time, "event": event, "risk": risk, "probability": probability}
    rows = pd.DataFrame({name: np.asarray(values, float) for name, values in columns.items()})
    means = rows.groupby(np.array(list(patients)), sort=False).agg(
        {"time": "first", "event": "first", "risk": "mean", "probability": "mean"}
    )
    counts = {name: means[name].to_numpy() for name in columns}
    return Tallies(means.index.to_numpy(str), np.full(len(means), fold), counts)


def survival_scorer(horizon: float) -> Scorer:
    """The scorer of `survival_tallies`. All of `METRICS` but `c_index` are about an event by the `horizon`."""

    def of_one_patient(counts: Counts) -> Metrics:
        return {name: np.full(len(counts["time"]), np.nan) for name in METRICS}

    return Scorer(lambda _: {}, within_folds=of_one_patient, jointly=partial(_metrics, horizon=horizon))


def c_index(time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> float:
    """Harrell's C-index of one model's scores, without an interval. It is NaN if no pair can be compared."""
    concordant, pairs = _concordant_pairs(np.asarray(time), np.asarray(event, bool), np.asarray(risk))
    return float(ratio(concordant.sum(), pairs.sum()))


def default_horizon(time: ArrayLike, column: str = "") -> float:
    """A round time at which a quarter of the patients are still followed.

    It is a whole number of years if the name of the time's `column` says that it is in days or months.
    """
    times = np.asarray(time, float)
    latest = float(np.quantile(times[times > 0], 0.75))
    year = 365 if "day" in column.lower() else 12 if "month" in column.lower() else math.inf
    step = year if latest >= year else 10.0 ** (math.floor(math.log10(latest)) - 1)
    return round(latest // step * step, 10)


@dataclass(frozen=True)
class Baseline:
    """Breslow's baseline hazard, which turns a risk score into the probability of an event by any time.

    The score must be a log relative hazard, as a model trained with Cox's loss gives. `dataclasses.asdict` of a
    baseline is plain JSON, and `Baseline(**stored)` reads it back.
    """

    times: list[float]
    cumulative_hazard: list[float]
    """At each of the `times`, for a patient whose score is `centre`."""
    centre: float

    @classmethod
    def fit(cls, time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> "Baseline":
        """Fit it to the training patients' outcomes and scores."""
        scores = np.asarray(risk, float)
        times, step = np.unique(np.asarray(time, float), return_inverse=True)
        centre, events = float(np.median(scores)), np.bincount(step, np.asarray(event, float))
        hazard = np.cumsum(events / _from_here_on(np.bincount(step, _relative_hazard(scores - centre))))
        return cls(times[events > 0].tolist(), hazard[events > 0].tolist(), centre)

    def probability(self, risk: ArrayLike, time: float) -> np.ndarray:
        """The probability of an event by this time, for each score."""
        hazard = [0.0, *self.cumulative_hazard][np.searchsorted(self.times, time, side="right")]
        return -np.expm1(-hazard * _relative_hazard(np.asarray(risk, float) - self.centre))


def _relative_hazard(score: np.ndarray) -> np.ndarray:
    return np.exp(score.clip(-100, 100))  # further out, sums overflow


def _from_here_on(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]


class Censoring:
    """Each patient's state at a horizon, with weights that make up for those who were censored before it.

    Attributes:
        cases: Who had the event by the horizon.
        weights: One over the chance of being followed for that long, by Kaplan-Meier; 0 if the state is unknown.
    """

    def __init__(self, time: np.ndarray, event: np.ndarray, horizon: float) -> None:
        self.cases, self.lost = event & (time <= horizon), ~event & (time < horizon)
        self.step = np.unique(np.minimum(time, horizon), return_inverse=True)[1]
        # At a tied time the events come first, so those patients were never at risk of being censored then.
        self.at_risk = (_from_here_on(np.bincount(self.step)) - np.bincount(self.step, self.cases)).clip(
            min=1
        )
        self.hazard = np.bincount(self.step, self.lost) / self.at_risk
        followed = np.cumprod([1.0, *(1 - self.hazard)])[self.step]
        self.weights = np.where(self.lost, 0.0, 1 / followed)

    def reweighted(self, value: float, without_each: np.ndarray) -> LeftOut:
        """Add to values without each patient what leaving them out does to the others' weights, to first order."""
        moves = np.bincount(self.step, without_each - value)
        of_later = (_from_here_on(moves) - moves) / self.at_risk
        exposure = np.cumsum([0.0, *(of_later * self.hazard)])[self.step + self.lost]
        return value, without_each + self.lost * of_later[self.step] - exposure


def _metrics(tallies: Tallies, horizon: float) -> dict[str, LeftOut]:
    _, first_row, patient = np.unique(tallies.patients, return_index=True, return_inverse=True)
    time, risk, probability = (tallies.counts[name] for name in ("time", "risk", "probability"))
    event = tallies.counts["event"] > 0
    censoring = Censoring(time[first_row], event[first_row], horizon)
    cases, weights = censoring.cases[patient], censoring.weights[patient]
    concordant, comparable, separated, paired = np.zeros((4, len(patient)))
    for fold in np.unique(tallies.folds):
        rows = tallies.folds == fold
        concordant[rows], comparable[rows] = _concordant_pairs(time[rows], event[rows], risk[rows])
        separated[rows], paired[rows] = _separated_pairs(cases[rows], weights[rows], risk[rows])

    metrics = dict.fromkeys(METRICS, (math.nan, np.full(len(first_row), np.nan)))
    metrics["c_index"] = _share(concordant, comparable, patient, counted=2)
    if weights[~cases].any():  # or else nobody was followed to the horizon
        at_horizon = {
            "auc": _share(separated, paired, patient, counted=2),
            "brier": _share(weights * (cases - probability) ** 2, weights, patient),
            **_calibration(cases, weights, probability, patient),
        }
        metrics |= {name: censoring.reweighted(*found) for name, found in at_horizon.items()}
    return metrics


def _share(part: np.ndarray, whole: np.ndarray, patient: np.ndarray, counted: int = 1) -> LeftOut:
    """A ratio of sums over rows. A pair is `counted` in two rows, and leaves with either of its patients."""
    parts, wholes = np.bincount(patient, part), np.bincount(patient, whole)
    top, bottom = parts.sum() / counted, wholes.sum() / counted
    rest = np.where(np.isclose(wholes, bottom, rtol=1e-9), 0.0, bottom - wholes)
    return float(ratio(top, bottom)), ratio(top - parts, rest)


def _concordant_pairs(time: np.ndarray, event: np.ndarray, risk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each patient, Harrell's comparable pairs that the scores put in order (ties count half), and all of them."""
    order = 2 * np.unique(time, return_inverse=True)[1] + ~event
    rank, everyone = np.unique(risk, return_inverse=True)[1], np.ones(len(time), bool)
    # A patient is paired with all who outlasted their event, and with all whose event they outlasted.
    outlasting = event * _later_and_lower(order, rank, everyone)
    outlasted = _later_and_lower(order.max() - order, rank.max() - rank, event)
    return tuple(outlasting + outlasted)


def _later_and_lower(order: np.ndarray, rank: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each row, how many of `among` are later in `order` and lower in `rank` (ties half), and how many are later.

    A lower rank shares the leading bits of a higher one and then has 0 for its 1. So one sort per bit counts them all.
    """
    span = order.max() + 1

    def later(group: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        keys = np.sort((group * span + order)[among])
        return np.searchsorted(keys, (wanted + 1) * span) - np.searchsorted(
            keys, wanted * span + order, "right"
        )

    prefixes = [rank >> bit for bit in range(int(rank.max()).bit_length())]
    lower = sum((prefix & 1) * later(prefix, prefix - 1) for prefix in prefixes)
    return np.stack([lower + later(rank, rank) / 2, later(0 * rank, 0 * rank)])


def _separated_pairs(
    cases: np.ndarray, weights: np.ndarray, risk: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each patient, the weight of their pairs of a case and a control that are in order, and of all of them."""
    rank = np.unique(risk, return_inverse=True)[1]
    of_cases, of_controls = (np.bincount(rank, weights * side) for side in (cases, ~cases))
    below, above = np.cumsum(of_controls) - of_controls / 2, _from_here_on(of_cases) - of_cases / 2
    return (
        weights * np.where(cases, below[rank], above[rank]),
        weights * np.where(cases, of_controls.sum(), of_cases.sum()),
    )


def _calibration(
    cases: np.ndarray, weights: np.ndarray, probability: np.ndarray, patient: np.ndarray
) -> dict[str, LeftOut]:
    """The slope of a weighted logistic regression on the log-odds, and the intercept with that slope held at 1."""
    odds = logit(probability.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))
    ones, found = np.ones((len(odds), 1)), {}
    positives, negatives = odds[cases], odds[~cases & (weights > 0)]
    if len(positives):
        found["calibration_intercept"] = _logistic(ones, odds, cases, weights, patient)
        # Where a threshold parts the two without error, the best slope is infinite.
        if positives.min() < negatives.max() and negatives.min() < positives.max():
            design = np.column_stack([(odds - odds.mean()) / odds.std(), ones])
            value, without_each = _logistic(design, 0 * odds, cases, weights, patient)
            found["calibration_slope"] = value / odds.std(), without_each / odds.std()
    return found


def _logistic(
    design: np.ndarray, offset: np.ndarray, cases: np.ndarray, weights: np.ndarray, patient: np.ndarray
) -> LeftOut:
    """The first coefficient. Without a patient it is one Newton step from that of everyone."""
    coefficients = np.zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        fitted = expit(design @ coefficients + offset)
        residuals, variances = weights * (cases - fitted), weights * fitted * (1 - fitted)
        pulls = np.linalg.solve(design.T * variances @ design, design.T)
        step = pulls @ residuals
        coefficients += step / max(1, np.abs(step).max())
    leverage = np.bincount(patient, variances * (pulls * design.T).sum(axis=0))
    value = float(coefficients[0])
    return value, value - ratio(np.bincount(patient, pulls[0] * residuals), 1 - leverage)
