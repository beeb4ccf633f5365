"""The segmentation task."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lobule.annotations import ClassMap
from lobule.annotations.classes import label_key
from lobule.cohort.cases import Case
from lobule.cohort.inventory import class_name
from lobule.data.tiling import Labels, Scale
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings, Settings
from lobule.tasks.base import (
    Decoder,
    Judged,
    Monitor,
    RegionTask,
    Scoring,
    Thresholds,
    channel_softmax,
)
from lobule.tasks.plan import TISSUE, Plan
from lobule.tasks.segmentation import SPEC
from lobule.tasks.segmentation.decoding import ObjectDecoder, pixel_classes
from lobule.tasks.segmentation.labels import AreaTargets, BorderTargets
from lobule.tasks.segmentation.scoring import (
    LEGEND,
    draw_agreement,
    judge_pixels,
    segmentation_scorer,
    tally_slide,
)

if TYPE_CHECKING:
    from torch import Tensor, nn


class Segmentation(RegionTask):
    """Outlines objects of each class.

    The network gives a logit for background and each class, and one more for being in an object's core. A border
    class, if there is one, comes before that. It is learnt like the others, and in prediction it separates the
    objects of its class.
    """

    spec = SPEC
    headline = ("dice", "iou", "ppv", "tpr", "kappa", "auc", "f1", "aji", "pq")
    aim = "outline"
    legend = LEGEND
    scores_areas = True

    def plan_options(self, settings: Settings, class_map: ClassMap, scale: Scale) -> dict[str, Any]:
        border = settings.border
        if border.of is None:
            return {}
        if not class_name(class_map, border.of):
            raise UserError(
                f"border.of: '{border.of}' is none of the classes ({listed(class_map.names)}). "
                "Name the class of the acini, or set border.of=null."
            )
        return {
            "border_class": class_map.index(border.of) or 0,
            "border_pixels": max(1.0, scale.pixels_in(border.um)),
        }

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
        return pixel_classes([scores[..., n] for n in range(scores.shape[2] - 1)], thresholds["foreground"])

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        mpp = truth.slide.require_mpp() if scoring.in_microns else None
        return tally_slide(truth, prediction, class_map, mpp)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return segmentation_scorer(class_map.names)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_agreement(truth, prediction, class_map)

    def judged_pixels(self, truth: Case, prediction: Case, class_map: ClassMap, window: Window) -> Judged:
        return judge_pixels(truth, prediction, class_map, window)

    def finds_tissue(self, plan: Plan) -> bool:
        return TISSUE in map(label_key, plan.class_map.names)

    def loss_terms(self, plan: Plan, settings: LossSettings) -> dict[str, float]:
        return {
            "a Dice term": 0 if settings.function else settings.dice,
            f"extra weight on objects' {settings.boundary.value}": settings.boundary_weight,
        }


TASKS = (Segmentation(),)
