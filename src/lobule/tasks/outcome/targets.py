"""The three kinds of outcome that a model of rows or of bags predicts, and how each is split, fitted and scored.

Their methods take a table of rows. Its columns are the truth (`label`, `value`, or `time` and `event`) and, once there
are predictions, `patient_id`, `fold` and those of `lobule.tabular.model.predicted_columns`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lobule.cohort.identifiers import match_key
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.evaluation.metrics import kappa
from lobule.evaluation.readers import WEIGHTINGS
from lobule.evaluation.regression import regression_scorer, regression_tallies
from lobule.evaluation.survival import Baseline, c_index, survival_scorer, survival_tallies
from lobule.evaluation.tallies import Metrics
from lobule.tabular.cox import RidgeCox
from lobule.tabular.model import probability_columns
from lobule.tabular.ranked import mean_auc
from lobule.tasks.classification.scoring import (
    class_counts,
    classification_scorer,
    operating_points,
    threshold_column,
)

SCALES = (("low", "intermediate", "high"), ("none", "partial", "complete"))
# Up to this many features, a logistic regression has scikit-learn's usual penalty. Beyond it, the penalty grows.
FEW_FEATURES = 5
# With ten events in perfect order, it leaves a hazard ratio of about 3 per standard deviation.
CAUTIOUS_PENALTY = 5.0


class Target(ABC):
    """What a model predicts.

    Attributes:
        name: Its column.
        classes: Empty for a number or a time.
    """

    name: str
    classes: Sequence[str] = ()

    @property
    def plan(self) -> dict[str, Any]:
        """As a run's record and a model's card store it. `target_of` reads it back."""
        return {"target": self.name, "classes": list(self.classes)}

    @property
    @abstractmethod
    def aim(self) -> str:
        """Completes "The model predicts ..."."""

    @property
    @abstractmethod
    def headline(self) -> tuple[str, ...]:
        """The metrics that are shown, the main one first."""

    @property
    @abstractmethod
    def scorer(self) -> Scorer:
        """Turns tallies into metrics."""

    @abstractmethod
    def tallies(self, fold: str, rows: pd.DataFrame) -> Tallies:
        """The tallies of one fold's predicted rows."""

    @abstractmethod
    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """The truth as an estimator takes it."""

    @abstractmethod
    def variety(self, rows: pd.DataFrame) -> int:
        """How many different outcomes the rows have. With fewer than two, nothing can be learnt or ranked."""

    @abstractmethod
    def skill(self, truth: np.ndarray, outputs: np.ndarray) -> float:
        """A quick score of one fold's encoded truth and a model's outputs, for permutation tests. Higher is better."""

    @abstractmethod
    def group_scores(self, rows: pd.DataFrame) -> np.ndarray:
        """Each row's outcome as numbers (rows, any) whose means can be compared between groups."""

    @abstractmethod
    def linear_model(self, features: int) -> Any:
        """A penalised linear estimator for this many features, of which any may be missing."""

    def cautious_model(self, features: int) -> Any:
        """As `linear_model`, for scores from a network that was trained on the same patients, which look too good."""
        return self.linear_model(features)

    def operating_points(self, rows: pd.DataFrame, outputs: np.ndarray) -> dict[str, float]:
        """The thresholds that a model's outputs for these validation rows suggest. Only classes have any."""
        return {}

    def tallies_by(self, rows: pd.DataFrame, keys: Sequence[str] = ("fold",)) -> Tallies:
        """The tallies of several folds. Only rows that agree in the columns `keys` are ranked against each other."""
        return Tallies.joined([self.tallies(str(key), part) for key, part in rows.groupby(list(keys))])


def target_of(plan: Mapping[str, Any]) -> Target:
    """The target that a run's record or a model's card describes."""
    if plan.get("event"):
        return TimeTarget(plan["target"], plan["event"], plan["horizon"])
    return ClassTarget(plan["target"], plan["classes"]) if plan["classes"] else NumberTarget(plan["target"])


def outcome_strata(truth: pd.DataFrame) -> pd.Series:
    """What folds balance: the class, the number's quartile, or the event and whether the time is above the median."""
    if "label" in truth:
        return truth["label"]
    if "value" in truth:
        return np.ceil(4 * truth["value"].rank(pct=True)).astype("str")
    is_late = truth.groupby("event")["time"].rank(pct=True) > 0.5
    return truth["event"].astype("str") + is_late.astype("str")


def as_scale(names: Sequence[str]) -> list[str] | None:
    """Three or more classes in their order, if they have one. Numbers keep their spacing: 1 is two steps from 3."""
    if len(names) < 3:
        return None
    if all(re.fullmatch(r"0|[1-9]\d?", name) for name in names):
        return list(map(str, range(min(map(int, names)), max(map(int, names)) + 1)))
    spelt = {match_key(name): name for name in names}
    return next(([spelt[key] for key in scale] for scale in SCALES if spelt.keys() == set(scale)), None)


@dataclass
class ClassTarget(Target):
    """A class. Its metrics are a classifier's, with weighted kappas where the classes have an order."""

    name: str
    classes: Sequence[str] = ()

    @property
    def aim(self) -> str:
        return f"{self.name} ({', '.join(self.classes)})"

    @property
    def headline(self) -> tuple[str, ...]:
        kappas = tuple(WEIGHTINGS) if as_scale(self.classes) else ("kappa",)
        return ("auc", *kappas, "f1", "balanced_accuracy", "accuracy", "calibration_error")

    @property
    def scorer(self) -> Scorer:
        plain = classification_scorer(self.classes)

        def pooled(counts: Counts) -> Metrics:
            kappas = {name: kappa(counts["confusion"], power) for name, power in WEIGHTINGS.items()}
            return plain.pooled(counts) | kappas

        return replace(plain, pooled=pooled) if as_scale(self.classes) else plain

    def tallies(self, fold: str, rows: pd.DataFrame) -> Tallies:
        true, scores = self.encode(rows), rows[probability_columns(self.classes)].to_numpy(float)
        called, size = scores.argmax(axis=1), len(self.classes)
        thresholds = rows.iloc[0].reindex(list(map(threshold_column, self.classes))).to_numpy(float)
        counts = (
            (str(patient), class_counts(true[own], called[own], size, scores[own], thresholds))
            for patient, own in rows.groupby("patient_id").indices.items()
        )
        return Tallies.of_fold(fold, counts, self.scorer)

    def operating_points(self, rows: pd.DataFrame, outputs: np.ndarray) -> dict[str, float]:
        counts = class_counts(self.encode(rows), outputs.argmax(axis=1), len(self.classes), outputs)
        return operating_points(counts["scores"], self.classes)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(rows["label"])

    def variety(self, rows: pd.DataFrame) -> int:
        return rows["label"].nunique()

    def skill(self, truth: np.ndarray, outputs: np.ndarray) -> float:
        present, labels = np.unique(truth, return_inverse=True)
        return mean_auc(np.log(outputs[:, present].clip(min=1e-300)), labels) if len(present) > 1 else np.nan

    def group_scores(self, rows: pd.DataFrame) -> np.ndarray:
        return pd.get_dummies(rows["label"]).to_numpy(float)

    def linear_model(self, features: int) -> Any:
        return _standardised(LogisticRegression(C=min(1, FEW_FEATURES / features), max_iter=1000))


@dataclass
class NumberTarget(Target):
    """A measurement, such as a recurrence score."""

    name: str

    @property
    def aim(self) -> str:
        return f"the value of {self.name}"

    @property
    def headline(self) -> tuple[str, ...]:
        return "r2", "correlation", "mae", "rmse"

    @property
    def scorer(self) -> Scorer:
        return regression_scorer()

    def tallies(self, fold: str, rows: pd.DataFrame) -> Tallies:
        return regression_tallies(
            fold, rows["patient_id"], self.encode(rows), rows["predicted"].to_numpy(float)
        )

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return rows["value"].to_numpy(float)

    def variety(self, rows: pd.DataFrame) -> int:
        return min(2, rows["value"].nunique())

    def skill(self, truth: np.ndarray, outputs: np.ndarray) -> float:
        return -float(np.mean((truth - outputs[:, 0]) ** 2))

    def group_scores(self, rows: pd.DataFrame) -> np.ndarray:
        return rows[["value"]].rank().to_numpy()

    def linear_model(self, features: int) -> Any:
        return _standardised(BayesianRidge())


@dataclass
class TimeTarget(Target):
    """The time to an event, which may be censored.

    Attributes:
        event: The column that says whether it was.
        horizon: The time by which the probability of the event is predicted.
    """

    name: str
    event: str
    horizon: float

    @property
    def plan(self) -> dict[str, Any]:
        return super().plan | {"event": self.event, "horizon": self.horizon}

    @property
    def aim(self) -> str:
        return f"the risk of the event ({self.event}), and its probability by {self.name} = {self.horizon:g}"

    @property
    def headline(self) -> tuple[str, ...]:
        return "c_index", "auc", "brier", "calibration_slope"

    @property
    def scorer(self) -> Scorer:
        return survival_scorer(self.horizon)

    def tallies(self, fold: str, rows: pd.DataFrame) -> Tallies:
        columns = rows[["time", "event", "risk", "p_event"]].to_numpy(float)
        return survival_tallies(fold, rows["patient_id"], *columns.T)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return rows[["time", "event"]].to_numpy(float)

    def variety(self, rows: pd.DataFrame) -> int:
        time, event = self.encode(rows).T
        return 2 if event.any() and time[event > 0].min() < time.max() else 1

    def skill(self, truth: np.ndarray, outputs: np.ndarray) -> float:
        return c_index(truth[:, 0], truth[:, 1] > 0, outputs[:, 0])

    def group_scores(self, rows: pd.DataFrame) -> np.ndarray:
        """Observed less expected events, as in the log-rank test."""
        time, event = self.encode(rows).T
        baseline = Baseline.fit(time, event, np.zeros(len(time)))
        expected = np.append(0, baseline.cumulative_hazard)[
            np.searchsorted(baseline.times, time, side="right")
        ]
        return (event - expected)[:, None]

    def linear_model(self, features: int) -> Any:
        return RidgeCox()

    def cautious_model(self, features: int) -> Any:
        return RidgeCox(CAUTIOUS_PENALTY)


def _standardised(estimator: Any) -> Any:
    return make_pipeline(
        SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler(), estimator
    )
