"""The task of finding boxes."""

from typing import TYPE_CHECKING

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.data.tiling import Labels
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings
from lobule.tasks.base import Decoder, Judged, Monitor, Scoring, ShapeTask, Thresholds
from lobule.tasks.boxes import SPEC
from lobule.tasks.boxes.decoding import CANDIDATES, BoxDecoder
from lobule.tasks.boxes.labels import SIDES, BoxTargets
from lobule.tasks.boxes.scoring import (
    LEGEND,
    box_counts,
    boxes_scorer,
    compare_slide,
    counts_in_microns,
    draw_boxes,
    judge_boxes,
)
from lobule.tasks.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor, nn


class Detection(ShapeTask):
    """Finds a box round each object. The network is a `lobule.networks.detector.Detector`, or follows its contract."""

    spec = SPEC
    headline = ("f1", "precision", "recall", "f1_macro", "ap")
    aim = "find"
    legend = LEGEND

    def labels(self, case: Case, plan: Plan) -> Labels:
        return BoxTargets(case.areas(plan.class_map))

    def outputs(self, plan: Plan) -> int:
        return len(plan.class_map.names) + SIDES

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.boxes.training import DetectorLoss

        return DetectorLoss()

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        return logits

    def thresholds(self, chosen: float | None) -> Thresholds:
        return {"score": CANDIDATES[0] if chosen is None else chosen}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.boxes.training import BoxMonitor

        return BoxMonitor(fixed)

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder:
        return BoxDecoder(plan, thresholds["score"], grid)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        comparison, areas = compare_slide(truth, prediction, class_map), truth.areas(class_map)
        counts = box_counts(comparison, len(class_map.names))
        if not scoring.in_microns:
            return counts
        reviewed = (areas.review.complete & areas.reviewed).area
        return counts | counts_in_microns(comparison, truth.slide.require_mpp(), reviewed)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return boxes_scorer(class_map.names)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_boxes(truth, prediction, class_map)

    def judged_shapes(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Judged:
        return judge_boxes(truth, prediction, class_map)


TASKS = (Detection(),)
