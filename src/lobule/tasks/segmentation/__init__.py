"""Segmentation: a class for every pixel, and touching objects told apart.

The network gives a logit for background and each class, and one more for being in an object's core. A border
class, if there is one, comes before that. It is learnt like the others, and in prediction parts its class's objects.
"""

from typing import TYPE_CHECKING

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.data.tiling import Labels
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings
from lobule.tasks.base import Decoder, Monitor, RegionTask, Scoring, Thresholds, channel_softmax
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.labels import AreaTargets, BorderTargets
from lobule.tasks.segmentation.scoring import (
    LEGEND,
    ObjectDecoder,
    draw_agreement,
    pixel_classes,
    segmentation_scorer,
    tally_slide,
)

if TYPE_CHECKING:
    from torch import Tensor, nn


class Segmentation:
    label_kind = "areas"
    headline: tuple[str, ...] = ("dice", "iou", "ppv", "tpr", "kappa", "auc", "f1", "aji", "pq")
    legend = LEGEND
    averages = True

    def labels(self, case: Case, plan: Plan) -> Labels:
        areas = case.areas(plan.class_map)
        if "border_class" not in plan.options:
            return AreaTargets(areas)
        width = plan.options["border_pixels"] * plan.scale.downsample(case.slide)
        return BorderTargets(areas, int(plan.options["border_class"]), width)

    def outputs(self, plan: Plan) -> int:
        return len(plan.class_map.names) + 2 + ("border_class" in plan.options)

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.segmentation.training import SegmentationLoss

        return SegmentationLoss(plan, settings)

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        import torch

        classes, core = channel_softmax(logits[:, :-1])[:, 1:], logits[:, -1:].sigmoid()
        if index := int(plan.options.get("border_class", 0)):
            inside, border = classes[:, index - 1 : index], classes[:, -1:]
            classes = torch.cat([classes[:, : index - 1], inside + border, classes[:, index:-1]], 1)
            core = inside + core * (1 - inside - border)
        return torch.cat([classes, core], 1)

    def thresholds(self, chosen: float | None) -> Thresholds:
        return {"foreground": 0.5 if chosen is None else chosen}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.segmentation.training import DiceMonitor

        return DiceMonitor(len(plan.class_map.names), fixed)

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder:
        return ObjectDecoder(plan, thresholds["foreground"], grid)

    def label_map(self, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> np.ndarray:
        return pixel_classes(list(np.moveaxis(scores, 2, 0)[:-1]), thresholds["foreground"])

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        pixel_area = truth.slide.require_mpp() ** 2 if scoring.in_microns else 1.0
        return tally_slide(truth, prediction, class_map, pixel_area)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return segmentation_scorer(class_map.names)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_agreement(truth, prediction, class_map)


TASK: RegionTask = Segmentation()
