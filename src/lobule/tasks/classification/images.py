"""Classification of whole images, by the manifest's `label`."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from lobule.annotations import IGNORE, SKIP, ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.data.tiling import Labels
from lobule.errors import UserError, listed
from lobule.evaluation import Counts
from lobule.frame import Window
from lobule.palette import RIGHT, WRONG
from lobule.tasks.base import ImageTask, Scoring, Thresholds
from lobule.tasks.classification import OF_IMAGES
from lobule.tasks.classification.base import Classification
from lobule.tasks.classification.scoring import (
    class_counts,
    given_probabilities,
    given_thresholds,
    probability_column,
)
from lobule.tasks.plan import Plan


def class_of(entry: Entry, class_map: ClassMap) -> int | None:
    """The index of the row's label; None if that is ignored or skipped."""
    label = entry.label or ""
    # A column of whole numbers is often saved as 0.0 and 1.0.
    index = class_map.index(label) or class_map.index(label.removesuffix(".0"))
    if not index:
        advice = (
            " A class can't be called background, so rename it, as in background:glass." if index == 0 else ""
        )
        raise UserError(
            f"Slide {entry.slide_id}: the label '{entry.label}' is none of the classes "
            f"({listed(class_map.names)}). In `classes`, map it to a class, ignore or skip." + advice
        )
    return None if index in (IGNORE, SKIP) else index


def compared_classes(truth: Entry, prediction: Entry, class_map: ClassMap) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted class, from 0: one of each, or none if the true label is ignored."""
    true, predicted = class_of(truth, class_map), class_of(prediction, class_map)
    if true is None:
        return np.zeros(0, int), np.zeros(0, int)
    if predicted is None:
        raise UserError(
            f"Slide {truth.slide_id}: the predicted label '{prediction.label}' is ignored. Predict a class."
        )
    return np.array([true - 1]), np.array([predicted - 1])


@dataclass
class ImageTargets:
    """Targets that are the same at every pixel: the image's class `index`, and any `others` that its task learns."""

    index: int | None
    others: tuple[int, ...] = ()
    notes: list[str] = field(default_factory=list)

    def touches(self, window: Window) -> bool:
        return self.index is not None

    def classes_in(self, window: Window) -> set[int]:
        """No part is marked out, so glass is not stored."""
        return set()

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        return np.full((height, width, 1 + len(self.others)), (self.index, *self.others), np.uint8)


class ImageClassification(Classification, ImageTask):
    """Classifies whole images, by the mean scores of the patches that cover them."""

    spec = OF_IMAGES
    aim = "classify images as"
    legend = "A green frame is the right class, and a magenta one the wrong class."

    def labels(self, case: Case, plan: Plan) -> Labels:
        return ImageTargets(class_of(case.entry, plan.class_map))

    def with_prediction(self, entry: Entry, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> Entry:
        names = plan.class_map.names
        columns = {probability_column(name): f"{p:.6g}" for name, p in zip(names, scores, strict=False)}
        extra = {**entry.extra, **self.columns(thresholds), **columns}
        return replace(entry, label=names[scores[: len(names)].argmax()], extra=extra)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        true, predicted = compared_classes(truth.entry, prediction.entry, class_map)
        row, where = prediction.entry.extra, f"Slide {prediction.entry.slide_id}"
        cells = {name: [cell] for name, cell in row.items() if name.startswith("p_")}
        given, thresholds = (
            given_probabilities(cells, class_map, where),
            given_thresholds(row, class_map, where),
        )
        return class_counts(
            true, predicted, len(class_map.names), None if given is None else given[: len(true)], thresholds
        )

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        picture = super().overlay(truth, prediction, class_map)
        right = class_of(truth.entry, class_map) == class_of(prediction.entry, class_map)
        width = max(2, len(picture) // 30)
        return cv2.copyMakeBorder(
            picture, width, width, width, width, cv2.BORDER_CONSTANT, value=RIGHT if right else WRONG
        )
