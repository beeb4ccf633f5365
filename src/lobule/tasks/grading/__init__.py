"""Grading: ordered classes for outlined lesions, or for whole images, and from those a grade per patient.

The network gives a patch a logit for each grade, then three for how many of the readers would agree.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.data.sampling import Placing
from lobule.data.tiling import Labels
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.metrics import PERCENTILE, PRESET_PERCENTILE, grade_numbers
from lobule.settings import LossSettings
from lobule.slides import Slide
from lobule.tasks.base import Monitor, Scoring, Task, Thresholds
from lobule.tasks.classification.base import Classification
from lobule.tasks.classification.images import ImageClassification, ImageTargets, class_of, compared_classes
from lobule.tasks.classification.scoring import probability_columns
from lobule.tasks.grading.scoring import (
    AGREEMENT,
    AGREEMENT_LEVELS,
    LEGEND,
    LesionTargets,
    agreement_level,
    compare_lesions,
    crop_centres,
    draw_lesions,
    grade_counts,
    grading_scorer,
)
from lobule.tasks.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor, nn


class Grading(Classification):
    headline: tuple[str, ...] = (
        "kappa_quadratic",
        "kappa_linear",
        "kappa",
        "accuracy",
        "kappa_quadratic_patient",
    )

    def outputs(self, plan: Plan) -> int:
        return super().outputs(plan) + AGREEMENT_LEVELS

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.grading.training import GradeLoss

        return GradeLoss(settings.agreement)

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        import torch

        return torch.cat(
            [logits[:, :-AGREEMENT_LEVELS].softmax(1), logits[:, -AGREEMENT_LEVELS:].softmax(1)], 1
        )

    def thresholds(self, chosen: float | None) -> Thresholds:
        """`threshold` is the percentile, as a share."""
        return {PERCENTILE: PRESET_PERCENTILE if chosen is None else 100 * chosen}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.grading.training import KappaMonitor

        return KappaMonitor(len(plan.class_map.names), fixed or self.thresholds(None))

    def scorer(self, class_map: ClassMap) -> Scorer:
        return grading_scorer(class_map.names)

    def columns(self, thresholds: Thresholds) -> dict[str, object]:
        return {PERCENTILE: f"{thresholds[PERCENTILE]:g}"}


class LesionGrading(Grading):
    label_kind = "areas"
    legend = LEGEND

    def labels(self, case: Case, plan: Plan) -> Labels:
        return LesionTargets(case, plan)

    def placing(self, plan: Plan) -> Placing:
        return Placing(0)

    def centres(self, geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
        return crop_centres(geometries, plan, slide)

    def classified(self, shapes: pd.DataFrame, scores: np.ndarray, plan: Plan, chained: bool) -> pd.DataFrame:
        """The median of the crops' grades, rounded up. A duct that a model found stays a duct."""
        names = plan.class_map.names
        grades = np.ceil(np.median(scores[..., : len(names)].argmax(axis=2), axis=1)).astype(int)
        mean = scores.mean(axis=1)
        numbers = np.array(grade_numbers(names))
        columns = {
            "grade": numbers[grades].astype(float),
            **probability_columns(mean[:, : len(names)], names),
        }
        if plan.options[AGREEMENT]:
            levels = mean[:, len(names) : len(names) + AGREEMENT_LEVELS]
            columns["expected_agreement"] = (
                levels @ np.arange(1, AGREEMENT_LEVELS + 1) / AGREEMENT_LEVELS
            ).round(4)
        labels = shapes["label"] if chained else pd.array(np.array(names)[grades], "str")
        return shapes.assign(label=labels, **columns)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        lesions, found, partner = compare_lesions(truth, prediction, class_map)
        true = lesions["class_index"].to_numpy() - 1
        return grade_counts(
            true, np.append(found, -1)[partner], found, prediction.entry, len(class_map.names)
        )

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_lesions(truth, *compare_lesions(truth, prediction, class_map), class_map)


class ImageGrading(Grading, ImageClassification):
    """Each image is one lesion."""

    def labels(self, case: Case, plan: Plan) -> Labels:
        level = agreement_level(np.array([case.entry.extra.get(AGREEMENT, np.nan)], float))
        return ImageTargets(class_of(case.entry, plan.class_map), (int(level[0]),))

    def labelled(self, entry: Entry, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> Entry:
        entry = replace(entry, extra={**entry.extra, **self.columns(thresholds)})
        return super().labelled(entry, scores, plan, thresholds)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        true, predicted = compared_classes(truth.entry, prediction.entry, class_map)
        return grade_counts(true, predicted, predicted, prediction.entry, len(class_map.names))


TASK = LesionGrading()
VARIANTS: tuple[Task, ...] = (TASK, ImageGrading())
