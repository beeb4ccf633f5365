"""Comparing predicted grades with true ones, lesion by lesion and then patient by patient."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lobule.annotations import IGNORE, ClassMap
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.evaluation.confusion import kappa
from lobule.evaluation.grades import PERCENTILE, grade_at, grade_numbers, match_lesions, read_percentile
from lobule.evaluation.ratios import per_class, ratio
from lobule.evaluation.readers import WEIGHTINGS
from lobule.evaluation.tallies import Metrics
from lobule.tasks.grading.lesions import graded_lesions

# By their distance from the preset, which settles ties.
PERCENTILES = (80.0, 90.0, 70.0, 100.0, 60.0, 50.0)


def compare_lesions(
    truth: Case, prediction: Case, class_map: ClassMap
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The true lesions, the predicted grades from 0, and for each true lesion its prediction or -1."""
    lesions, found = graded_lesions(truth, class_map), _predicted(prediction, class_map)
    partner, pairs = np.full(len(lesions), -1), match_lesions(lesions, found)
    partner[pairs["drawn"]] = pairs["predicted"]
    # The grades of outlines that nobody graded, such as normal ducts, are not the patient's.
    areas, grades = of_kind(truth.annotations.shapes, "areas"), found["index"].to_numpy(copy=True)
    ungraded = match_lesions(areas[~areas["id"].isin(lesions["id"])], found)["predicted"]
    grades[np.setdiff1d(ungraded, partner)] = -1
    return lesions, grades, partner


def _predicted(prediction: Case, class_map: ClassMap) -> pd.DataFrame:
    """A grade is a shape's label, or else its `grade` measurement."""
    areas, names = prediction.own(of_kind(prediction.annotations.shapes, "areas")), class_map.names
    indices = np.array([class_map.index(label) or 0 for label in areas["label"]], int)
    measured = areas["grade"].to_numpy(float) if "grade" in areas else np.full(len(areas), np.nan)
    for index, number in enumerate(grade_numbers(names), 1):
        indices[(indices == 0) & (measured == number)] = index
    graded = (indices > 0) & (indices != IGNORE)
    if not graded.any() and (unknown := class_map.unknown(areas["label"])):
        raise UserError(
            f"{prediction.annotations.title}: the labels {listed(unknown)} are none of the grades ({listed(names)}). "
            "Map them in `classes`."
        )
    return areas.assign(index=indices - 1)[graded]


def grade_counts(true: np.ndarray, predicted: np.ndarray, every: np.ndarray, row: Entry, size: int) -> Counts:
    """`predicted` pairs with `true`, and `every` has all predictions. In both, -1 is no grade."""
    confusion = np.zeros((size, size))
    np.add.at(confusion, (true[predicted >= 0], predicted[predicted >= 0]), 1)
    percentile = read_percentile(row.extra.get(PERCENTILE))
    grades = [np.bincount(part, minlength=size) for part in (true, every[every >= 0])]
    return {
        "confusion": confusion,
        "grades": np.array(grades, float),
        PERCENTILE: np.array([percentile, 1.0]),
    }


def patient_confusion(grades: np.ndarray, percentile: float) -> np.ndarray:
    """A patient's true grade is that of their highest lesion."""
    confusion = np.zeros((grades.shape[1],) * 2)
    if grades.any(axis=1).all():
        confusion[grade_at(grades[0], 100), grade_at(grades[1], percentile)] = 1
    return confusion


def best_percentile(tallies: Tallies) -> float:
    """The one with the least squared error. Kappa would be undefined for a few patients of one grade."""
    steps = np.arange(tallies.counts["grades"].shape[-1])
    cost = np.subtract.outer(steps, steps) ** 2
    return min(
        PERCENTILES,
        key=lambda p: sum((patient_confusion(each, p) * cost).sum() for each in tallies.counts["grades"]),
    )


def grading_scorer(grades: Sequence[str]) -> Scorer:
    def per_patient(counts: Counts) -> Counts:
        total, slides = counts[PERCENTILE]
        return counts | {"patient_confusion": patient_confusion(counts["grades"], total / slides)}

    def pooled(counts: Counts) -> Metrics:
        metrics: Metrics = {}
        lesions = counts["confusion"]
        for suffix, confusion in (("", lesions), ("_patient", counts["patient_confusion"])):
            metrics |= {name + suffix: kappa(confusion, power) for name, power in WEIGHTINGS.items()}
            metrics["accuracy" + suffix] = ratio(
                np.trace(confusion, axis1=-2, axis2=-1), confusion.sum(axis=(-2, -1))
            )
        metrics["graded"] = ratio(lesions.sum(axis=(-2, -1)), counts["grades"][..., 0, :].sum(axis=-1))
        return metrics | per_class(
            "recall", ratio(lesions.diagonal(axis1=-2, axis2=-1), lesions.sum(axis=-1)), grades
        )

    return Scorer(pooled, per_patient=per_patient)
