"""Classification of the tissue in outlines, learnt from square tiles inside them and predicted as a map of tiles."""

from collections import Counter
from typing import Any

import cv2
import numpy as np
import pandas as pd

from lobule.annotations import IGNORE, AreaRaster, ClassMap, LabelledAreas, ObjectStitcher, shape_table
from lobule.cohort.cases import LEVELS, Case, ProbabilityMap
from lobule.data.sampling import ROOM_STEPS, Placing
from lobule.data.tiling import Labels, Scale
from lobule.evaluation import Counts
from lobule.frame import Box, Window
from lobule.settings import Settings
from lobule.tasks.base import Decoder, Judged, RegionTask, Scoring, Thresholds
from lobule.tasks.classification import OF_TILES
from lobule.tasks.classification.base import Classification
from lobule.tasks.classification.scoring import class_counts, given_thresholds
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.labels import AreaTargets
from lobule.tasks.segmentation.scoring import LEGEND, draw_agreement, judge_pixels

# Scores come from a lattice of this spacing, in microns or else in pixels, whatever the model's tiles are.
LATTICE_UM, LATTICE_PIXELS, BLOCK = 4.0, 8.0, 512


class TileTargets(AreaTargets):
    """Targets with the class wherever a tile centred there lies within it, and how much larger that tile could be."""

    def __init__(self, areas: LabelledAreas, plan: Plan) -> None:
        super().__init__(areas)
        self._half, self._reach = plan.patch / 2, round(plan.patch / 2 * plan.options["largest_tile"]) + 1

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        around, inner = grid.surroundings(Box(column, row, width, height), self._reach)
        classes, _ = self.areas.render(around)
        room = np.zeros(classes.shape, np.float32)
        for index in set(np.flatnonzero(np.bincount(classes.ravel())).tolist()) - {0, IGNORE}:
            room += cv2.distanceTransform((classes == index).view(np.uint8), cv2.DIST_C, 3).clip(
                max=self._reach
            )
        room = room[inner] / self._half
        steps = (room * ROOM_STEPS).clip(max=255).astype(np.uint8)
        return np.dstack([np.where(room >= 1, classes[inner], np.uint8(IGNORE)), steps])


class TileDecoder:
    """Joins neighbouring tiles of one class into a shape."""

    def __init__(self, plan: Plan, grid: Window) -> None:
        self.names, self.stitcher = np.array(plan.class_map.names), ObjectStitcher(grid)

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        from skimage.measure import label

        classes = _likeliest(scores)
        # Nothing is known beyond the block, so its shapes end with it.
        self.stitcher.add(column, row, np.pad(label(classes, connectivity=1), ((0, 1), (0, 1))), classes)

    def take(self, last: bool) -> pd.DataFrame:
        geometries, indices = self.stitcher.take(last)
        return shape_table(geometries, self.names[indices - 1].tolist(), origin="predicted")


def _likeliest(scores: np.ndarray) -> np.ndarray:
    return ((scores.argmax(axis=2) + 1) * scores.any(axis=2)).astype(np.uint8)


class TileClassification(Classification, RegionTask):
    """Classifies tissue tile by tile.

    Its models record no class shares. Only where a tile fits is counted, which would make thin structures seem
    rarer than they are.
    """

    spec = OF_TILES
    aim = "classify tissue as"
    legend = LEGEND
    scores_areas = True

    def plan_options(self, settings: Settings, class_map: ClassMap, scale: Scale) -> dict[str, Any]:
        return {"largest_tile": settings.largest_tile}

    def labels(self, case: Case, plan: Plan) -> Labels:
        return TileTargets(case.areas(plan.class_map), plan)

    def placing(self, plan: Plan) -> Placing:
        return Placing(0, plan.options["largest_tile"])

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder:
        return TileDecoder(plan, grid)

    def label_map(self, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> np.ndarray:
        return _likeliest(scores)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        """Over all tissue of a class, up to its edges. Tissue with no prediction is an error of its own."""
        areas, predicted = truth.areas(class_map), AreaRaster(prediction.annotations.shapes, class_map)
        probabilities, size = ProbabilityMap.of(prediction, class_map.names), len(class_map.names)
        grid = truth.extent.window(
            LATTICE_UM / truth.slide.require_mpp() if scoring.in_microns else LATTICE_PIXELS
        )
        thresholds = given_thresholds(prediction.entry.extra, class_map, f"Slide {prediction.entry.slide_id}")
        total: Any = Counter()
        total.update(class_counts(np.zeros(0, int), np.zeros(0, int), size, None))
        for block in (block for *_, block in grid.blocks(BLOCK) if areas.touches(block)):
            true, found = (side.render(block)[0].astype(int) for side in (areas, predicted))
            counted = (true > 0) & (true != IGNORE)
            found = np.where((found > 0) & (found != IGNORE), found - 1, size)
            given = probabilities.sample(block)[:, counted].T / (LEVELS - 1) if probabilities else None
            total.update(class_counts(true[counted] - 1, found[counted], size, given, thresholds))
        return dict(total)

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_agreement(truth, prediction, class_map, background=False)

    def judged_pixels(self, truth: Case, prediction: Case, class_map: ClassMap, window: Window) -> Judged:
        return judge_pixels(truth, prediction, class_map, window, background=False)
