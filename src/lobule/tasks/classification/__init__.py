"""Classification of whole images, by the manifest's `label`. The network gives a logit for each class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.evaluation import Counts, Scorer
from lobule.settings import LossSettings
from lobule.tasks.base import ImageTask, Monitor, Scoring, Thresholds
from lobule.tasks.classification.scoring import classification_scorer, probability_column, tally_image
from lobule.tasks.classification.targets import ImageTargets, class_of
from lobule.tasks.plan import Plan
from lobule.tiles.cutting import Labels

if TYPE_CHECKING:
    from torch import Tensor, nn

PICTURE_SIDE = 256
RIGHT, WRONG = (0, 200, 80), (255, 0, 200)


class Classification:
    label_kind = "images"
    headline: tuple[str, ...] = ("auc", "f1", "balanced_accuracy", "accuracy", "kappa", "calibration_error")
    legend = "A green frame is the right class, and a magenta one the wrong class."

    def labels(self, case: Case, class_map: ClassMap) -> Labels:
        return ImageTargets(class_of(case.entry, class_map))

    def outputs(self, plan: Plan) -> int:
        if len(plan.class_map.names) < 2:
            raise UserError(
                "Classification needs two classes or more. Check the `label` column and `classes`."
            )
        return len(plan.class_map.names)

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.classification.training import ClassLoss

        return ClassLoss()

    def scores(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(1)

    def thresholds(self, chosen: float | None) -> Thresholds:
        if chosen is not None:
            raise UserError("threshold: an image takes its likeliest class. Leave `threshold` out.")
        return {}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.classification.training import AucMonitor

        return AucMonitor(plan.class_map.names)

    def labelled(self, entry: Entry, scores: np.ndarray, plan: Plan, shares: Mapping[str, float]) -> Entry:
        names = plan.class_map.names
        # Training showed the classes equally often. Their real shares turn its scores into probabilities.
        weighted = scores * [shares[name] for name in names]
        columns = {
            probability_column(name): f"{p:.6g}"
            for name, p in zip(names, weighted / weighted.sum(), strict=True)
        }
        return replace(
            entry, label=names[weighted.argmax()], annotations=(), extra={**entry.extra, **columns}
        )

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        return tally_image(truth.entry, prediction.entry, class_map)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return classification_scorer(class_map.names)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        picture, _ = truth.slide.thumbnail(PICTURE_SIDE, truth.extent)
        right = class_of(truth.entry, class_map) == class_of(prediction.entry, class_map)
        width = max(2, len(picture) // 30)
        return cv2.copyMakeBorder(
            picture, width, width, width, width, cv2.BORDER_CONSTANT, value=RIGHT if right else WRONG
        )


TASK: ImageTask = Classification()
