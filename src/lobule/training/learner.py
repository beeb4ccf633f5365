"""What cross-validation and tuning ask of a kind of model. Networks and tabular models each have a learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, Protocol, Self, TypeVar

import pandas as pd

from lobule.cohort.inventory import Inventory
from lobule.cohort.splits import Fold, Split, nested_share, strata
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.report.results import Results
from lobule.settings import Device, Launcher, Settings
from lobule.training.run_folder import RunFolder

FEWEST_PATIENTS_FOR_VALIDATION = 20
# What `fit` may leave in its work folder, to be kept beside the fold's model.
CURVES, HARDWARE = "curves.csv", "hardware.json"


class Saveable(Protocol):
    """A fitted model."""

    def save(self, folder: Path) -> None: ...


Fitted = TypeVar("Fitted", bound=Saveable)


@dataclass(frozen=True)
class Progress:
    """Where a fold's training stands at the end of a round.

    Attributes:
        curves: A row for each round so far, with its `step`, `loss` and any validation score.
        score: Computes the main metric of the model as it is now, or NaN where that is undefined.
    """

    curves: list[dict[str, float]]
    score: Callable[[], float]


OnRound = Callable[[Progress], None]
"""Called after each round of training. It may raise, to stop a trial."""


@dataclass(frozen=True)
class RunResults(Results):
    """A finished run's out-of-fold results.

    Attributes:
        predictions: Each fold's table of predicted rows.
        experiment: The settings as YAML.
        tuned_on: How many of the scored patients had helped to choose the settings.
        test_scorings: How often the study's test set has been scored.
    """

    run: RunFolder
    by_fold: dict[str, dict[str, Estimate]]
    predictions: dict[Fold, pd.DataFrame]
    experiment: str
    tuned_on: int
    test_scorings: int


class Learner(ABC, Generic[Fitted]):
    """One kind of model on one cohort: how to fit it on a fold and score the patients held out.

    A learner is sent to other processes and to Slurm jobs, so it must pickle.

    Attributes:
        folds: Those that are trained and scored.
        patients: The labelled patients outside the test set.
        headline: The metrics shown in the terminal, the main one first.
        record: The run's `fingerprint`, `plan` and `tags`, as kept in run.json.
    """

    settings: Settings
    inventory: Inventory
    split: Split
    folds: list[Fold]
    patients: set[str]
    classes: Sequence[str]
    headline: tuple[str, ...]
    record: dict[str, Any]

    predictions_table = "cohort"
    """The name of the table in `predictions/` that joins the folds' own."""
    predictions_order: tuple[str, ...] = ("patient_id",)
    """The columns that it is sorted by."""
    trains_in_rounds = False
    """Whether `fit` reports its progress, so that tuning can stop a trial within a fold."""

    def choose_folds(self, folds: Iterable[Fold]) -> None:
        """Set `folds` to those that `only_fold` names, each with the `train_fraction` of its training patients."""
        folds, settings = list(folds), self.settings
        self.folds = [self._thinned(fold) for fold in folds if settings.only_fold in (None, fold.label)]
        if not self.folds:
            names = dict.fromkeys(fold.label for fold in folds)
            raise UserError(
                f"only_fold: there is no fold '{settings.only_fold}'. Choose from: {listed(names)}."
            )

    def _thinned(self, fold: Fold) -> Fold:
        if self.settings.train_fraction == 1:
            return fold
        outcomes = self.outcomes(self.patients.intersection(fold.training))
        kept = nested_share(outcomes, self.settings.train_fraction, (fold.name, self.settings.seed))
        return replace(fold, training=tuple(patient for patient in fold.training if patient in kept))

    def outcomes(self, patients: Iterable[str]) -> Mapping[str, Hashable]:
        """What a share of these patients is balanced by."""
        return {
            patient: each.outcome for patient, each in strata(self.inventory.cohort.only(patients)).items()
        }

    @property
    def training_patients(self) -> float:
        """How many labelled patients a fold trains on, on average."""
        return fmean(len(self.patients.intersection(fold.training)) for fold in self.folds)

    def with_settings(self, settings: Settings, folds: Sequence[Fold] | None = None) -> Self:
        """The same data under a trial's or a winner's settings, and perhaps on a search's inner folds."""
        changed = copy(self)
        changed.settings, changed.folds = settings, list(folds or self.folds)
        return changed

    @property
    def device(self) -> Device:
        """What its jobs run on."""
        return Device.cpu

    @property
    def steps(self) -> int:
        """The training steps of each fold."""
        return 0

    @property
    @abstractmethod
    def scorer(self) -> Scorer:
        """Turns tallies into metrics."""

    @property
    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The settings that MLflow shows."""

    @abstractmethod
    def check(self) -> None:
        """Refuse settings with which the model can't be built."""

    def can_score(self, patient: str) -> bool:
        """Whether a patient has labels that count as truth. Unreviewed predictions are only trained on."""
        return patient in self.patients

    @abstractmethod
    def count_classes(self, patients: Iterable[str]) -> int:
        """How many of the classes these patients have between them."""

    @abstractmethod
    def launcher(self, jobs: int) -> Launcher:
        """The user's launcher, with what they left open chosen for this many folds or trials."""

    @abstractmethod
    def describe(self, launcher: Launcher, jobs: int) -> str:
        """A line for the terminal, before training."""

    def download(self) -> None:
        """Download pretrained weights, so that offline workers find them in the cache."""

    @abstractmethod
    def fit(self, fold: Fold, work: Path, on_round: OnRound) -> Fitted:
        """Train on the fold's training patients. Checkpoints in the folder `work` let a killed fit resume."""

    def export(self, saved: Path) -> None:
        """Add to a saved model whatever else is deployed with it."""

    @abstractmethod
    def score(self, fold: Fold, fitted: Fitted, scratch: Path) -> Tallies:
        """Score a trial's model on the fold's held-out patients. Nothing in `scratch` is kept."""

    @abstractmethod
    def score_saved(self, fold: Fold, fitted: Fitted | None, run: RunFolder, staged: Path) -> Tallies:
        """Score the model that a run has saved, and write its predictions into `staged`, laid out as the run is.

        `fitted` is that model, if it is still in memory.
        """

    def spare_cores(self, launcher: Launcher) -> int:
        """How many cores can score one fold while this process trains the next."""
        return 0

    def has_room_to_score(self) -> bool:
        """Whether memory allows that too, judged just after a fold was trained."""
        return True

    @abstractmethod
    def truths(self, patients: Sequence[str]) -> dict[str, str]:
        """A fingerprint of what each patient is scored against, by which `compare` pairs two runs."""

    @abstractmethod
    def write_report(self, staged: Path, results: RunResults) -> None:
        """Describe the run in a `Page`, and pass that to `write_results`."""
