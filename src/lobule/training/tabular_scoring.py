"""The metrics of a tabular model: a classifier's, and weighted kappas where the classes have an order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.evaluation.confusion import kappa
from lobule.evaluation.readers import WEIGHTINGS
from lobule.evaluation.tallies import Metrics
from lobule.tasks.classification.scoring import class_counts, classification_scorer

SCALES = (("low", "intermediate", "high"), ("none", "partial", "complete"))


def as_scale(names: Sequence[str]) -> list[str] | None:
    """Three or more classes in their order, if they have one. Numbers keep their spacing: 1 is two steps from 3."""
    if len(names) < 3:
        return None
    if all(re.fullmatch(r"0|[1-9]\d?", name) for name in names):
        return list(map(str, range(min(map(int, names)), max(map(int, names)) + 1)))
    spelt = {match_key(name): name for name in names}
    return next(([spelt[key] for key in scale] for scale in SCALES if spelt.keys() == set(scale)), None)


@dataclass(frozen=True)
class TabularScoring:
    classes: Sequence[str]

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

        return Scorer(pooled, plain.within_folds) if as_scale(self.classes) else plain

    def score(
        self, fold: str, ids: pd.DataFrame, labels: pd.Series, predicted: pd.DataFrame
    ) -> tuple[pd.DataFrame, Tallies]:
        """The rows as users get them, and their tallies. `labels` are positions in the classes."""
        true, scores = labels.to_numpy(), predicted.drop(columns="predicted").to_numpy()
        counts = (
            (
                str(patient),
                class_counts(true[rows], scores[rows].argmax(axis=1), len(self.classes), scores[rows]),
            )
            for patient, rows in ids.groupby("patient_id").indices.items()
        )
        rows = ids.assign(label=[self.classes[index] for index in true]).join(predicted)
        return rows, Tallies.of_fold(fold, counts, self.scorer)
