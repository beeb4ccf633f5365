"""The task of finding cells."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.data.store import PatientTiles, foreground_pixels
from lobule.data.tiling import Labels
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings, Settings
from lobule.tasks.base import (
    Decoder,
    Judged,
    Monitor,
    Scoring,
    ShapeTask,
    Thresholds,
    channel_softmax,
)
from lobule.tasks.plan import NUCLEUS_UM, Plan, Sizes, TrainingImages
from lobule.tasks.points import SPEC
from lobule.tasks.points.decoding import CANDIDATES, SMOOTHING, SMOOTHING_UM, PeakDecoder
from lobule.tasks.points.labels import PointTargets
from lobule.tasks.points.scoring import LEGEND, draw_points, judge_points, points_scorer, tally_slide

if TYPE_CHECKING:
    from torch import Tensor, nn


class Points(ShapeTask):
    """Finds cells as points. The network gives a logit for each class, and one more for being at a cell's centre."""

    spec = SPEC
    headline = ("f1_macro", "f1", "precision", "recall", "count_error")
    aim, conjunction = "find cells that are", "or"
    legend = LEGEND
    needs_microns = matches_points = True
    # The network sees cells as often as they occur, and would call too few of the rarer classes.
    share_power = -0.5

    def sizes(self, images: TrainingImages) -> Sizes:
        return Sizes.of_objects(dict.fromkeys(images.classes, NUCLEUS_UM))

    def class_amounts(
        self, plan: Plan, inventory: Inventory, entries: Sequence[Entry], tiles: Sequence[PatientTiles]
    ) -> np.ndarray:
        return foreground_pixels(tiles)

    def labels(self, case: Case, plan: Plan) -> Labels:
        return PointTargets(case, plan.class_map)

    def outputs(self, plan: Plan) -> int:
        return len(plan.class_map.names) + 1

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.points.training import PeakLoss

        return PeakLoss(plan, settings.hausdorff)

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        return channel_softmax(logits[:, :-1]) * logits[:, -1:].sigmoid()

    def thresholds(self, chosen: float | None) -> Thresholds:
        return {"peak": CANDIDATES[0] if chosen is None else chosen, SMOOTHING: SMOOTHING_UM}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.points.training import PeakMonitor

        return PeakMonitor(plan, fixed)

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder:
        return PeakDecoder(plan, thresholds, grid)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        return tally_slide(truth, prediction, class_map, scoring.match_um)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return points_scorer(class_map.names)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_points(truth, prediction, class_map)

    def judged_shapes(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Judged:
        return judge_points(truth, prediction, class_map, scoring.match_um)

    def loss_terms(self, plan: Plan, settings: LossSettings) -> dict[str, float]:
        return {"a Hausdorff term": settings.hausdorff}

    def scoring_sentence(self, settings: Settings) -> str:
        return f"A predicted cell matched a true one, one to one, within {settings.match_um:g} µm."


TASKS = (Points(),)
