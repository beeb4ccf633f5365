"""Each patient reduced to counts, and a fingerprint of what they were scored against."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from lobule.errors import refuse_newer
from lobule.files import atomic_write, write_json

FORMAT_VERSION = 1

Counts = dict[str, np.ndarray]
Metrics = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scorer:
    """A task's metrics. Each function takes counts with one leading axis, and gives values along it.

    Attributes:
        pooled: Sees counts summed over all patients.
        within_folds: Sees one fold at a time, because scores from differently calibrated models must not be
            ranked together. Its values are then averaged.
        fold_weights: Each fold's weight in that average, by metric, such as its number of comparable pairs for an
            AUC. A metric with no weight is the mean of its classes' values, or else of the folds' alike.
        per_patient: Adds to one patient's counts what only all their slides together can say.
        jointly: For metrics that no sum of counts gives, such as the C-index. It sees every row, and gives each
            metric's value and its values without each patient, in the order of `np.unique`.
        patient_means: The pooled metrics that are also given as the mean of the patients' own values.
        measures: Sees each patient's counts, and gives what a study would measure, such as a density, as arrays
            (annotated or predicted, patient). Their ICC and limits of agreement become metrics.
        allowances: Sees each patient's counts, and gives how much lower and how much higher a metric's interval
            must reach, for errors that its variance doesn't show.
    """

    pooled: Callable[[Counts], Metrics]
    within_folds: Callable[[Counts], Metrics] = lambda _: {}
    fold_weights: Callable[[Counts], Metrics] = lambda _: {}
    per_patient: Callable[[Counts], Counts] = lambda counts: counts
    jointly: Callable[["Tallies"], dict[str, tuple[float, np.ndarray]]] = lambda _: {}
    patient_means: Sequence[str] = ()
    measures: Callable[[Counts], Metrics] = lambda _: {}
    allowances: Callable[[Counts], Metrics] = lambda _: {}


@dataclass(frozen=True)
class Tallies:
    """A row per patient and fold. Repeated cross-validation gives a patient several rows."""

    patients: np.ndarray
    folds: np.ndarray
    counts: Counts

    @classmethod
    def of_fold(
        cls, fold: str, slides: Iterable[tuple[str, Counts]], scorer: Scorer | None = None
    ) -> "Tallies":
        """Add up the counts of each patient's slides."""
        totals: dict[str, Counts] = {}
        for patient, counts in slides:
            before = totals.get(patient, {})
            totals[patient] = {name: before.get(name, 0) + count for name, count in counts.items()}
        rows = [scorer.per_patient(counts) if scorer else counts for counts in totals.values()]
        return cls(np.array(list(totals)), np.array([fold] * len(rows)), _stacked(rows))

    @classmethod
    def joined(cls, parts: Sequence["Tallies"]) -> "Tallies":
        """The rows of all the parts, with the counts that they all have."""
        names = [name for name in parts[0].counts if all(name in part.counts for part in parts)]
        return cls(
            np.concatenate([part.patients for part in parts]),
            np.concatenate([part.folds for part in parts]),
            {name: np.concatenate([part.counts[name] for part in parts]) for name in names},
        )

    def completed(self, scorer: Scorer) -> "Tallies":
        """With all that `scorer.per_patient` adds, of which an earlier version may have stored less."""
        rows = ({name: count[row] for name, count in self.counts.items()} for row in range(len(self.folds)))
        return Tallies(self.patients, self.folds, _stacked(list(map(scorer.per_patient, rows))))

    def only(self, patients: Iterable[str]) -> "Tallies":
        rows = np.isin(self.patients, list(patients))
        return Tallies(
            self.patients[rows], self.folds[rows], {name: count[rows] for name, count in self.counts.items()}
        )

    def save(self, path: Path) -> None:
        arrays: dict = {
            "version": FORMAT_VERSION,
            "patients": self.patients,
            "folds": self.folds,
            **self.counts,
        }
        with atomic_write(path) as aside:
            np.savez_compressed(aside, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Tallies":
        with np.load(path) as stored:
            arrays = dict(stored)
        refuse_newer(path, arrays.pop("version"), FORMAT_VERSION)
        return cls(arrays.pop("patients"), arrays.pop("folds"), arrays)


def _stacked(rows: Sequence[Counts]) -> Counts:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


TRUTH_FILE, TALLIES_FILE = "truth.json", "tallies.npz"


@dataclass(frozen=True)
class Truths:
    """What a run's patients were scored against, so that two runs are paired only where that is the same."""

    patients: dict[str, str]
    """A fingerprint of each scored patient's annotations or labels."""
    tuned_on: int = 0
    """How many of them also chose the run's settings."""

    def save(self, path: Path) -> None:
        write_json(path, {"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, path: Path) -> "Truths":
        stored = json.loads(path.read_bytes())
        refuse_newer(path, stored.pop("version"), FORMAT_VERSION)
        return cls(**stored)
