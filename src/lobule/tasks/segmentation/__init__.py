"""Segmentation: a class for every pixel, and touching objects told apart.

The network gives a logit for background and each class, and one more for being in an object's core.
"""

from typing import TYPE_CHECKING

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings
from lobule.tasks.base import Decoder, Monitor, Scoring, ShapeTask, Thresholds
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.decoding import ObjectDecoder
from lobule.tasks.segmentation.overlay import LEGEND, draw_agreement
from lobule.tasks.segmentation.scoring import segmentation_scorer, tally_slide
from lobule.tasks.segmentation.targets import AreaTargets
from lobule.tiles.cutting import Labels

if TYPE_CHECKING:
    from torch import Tensor, nn


class Segmentation:
    label_kind = "areas"
    headline: tuple[str, ...] = ("dice", "iou", "ppv", "tpr", "kappa", "auc", "f1", "aji", "pq")
    legend = LEGEND

    def labels(self, case: Case, class_map: ClassMap) -> Labels:
        return AreaTargets(case.areas(class_map))

    def outputs(self, plan: Plan) -> int:
        return len(plan.class_map.names) + 2

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.segmentation.loss import SegmentationLoss

        return SegmentationLoss(plan, settings)

    def scores(self, logits: "Tensor") -> "Tensor":
        import torch

        return torch.cat([logits[:, :-1].softmax(1)[:, 1:], logits[:, -1:].sigmoid()], 1)

    def thresholds(self, chosen: float | None) -> Thresholds:
        return {"foreground": 0.5 if chosen is None else chosen}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.segmentation.monitor import DiceMonitor

        return DiceMonitor(len(plan.class_map.names), fixed)

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder:
        return ObjectDecoder(plan, thresholds["foreground"], grid)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        pixel_area = truth.slide.require_mpp() ** 2 if scoring.in_microns else 1.0
        return tally_slide(truth, prediction, class_map, pixel_area)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return segmentation_scorer(class_map.names)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_agreement(truth, prediction, class_map)


TASK: ShapeTask = Segmentation()
