"""Classification of cells at given points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from lobule.annotations import IGNORE, ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.data.sampling import Placing
from lobule.data.store import PatientTiles, foreground_pixels
from lobule.data.tiling import Labels
from lobule.evaluation import Counts
from lobule.frame import Window
from lobule.slides import Slide
from lobule.tasks.base import Judged, ObjectTask, Scoring
from lobule.tasks.classification import OF_CELLS
from lobule.tasks.classification.base import Classification
from lobule.tasks.classification.scoring import (
    class_counts,
    given_probabilities,
    given_thresholds,
    probability_columns,
)
from lobule.tasks.plan import Plan
from lobule.tasks.points.labels import Marks, predicted_table, reviewed_points
from lobule.tasks.points.scoring import LEGEND, draw_points, judge_points

# Detectors, and people, miss a nucleus's centre by about this much.
JITTER_UM = 1.0
CELLS_SHARING_A_PATCH = 2


class CellTargets:
    """Targets with each cell's class at the pixel under it. Other pixels are stored only as its surroundings."""

    def __init__(self, case: Case, plan: Plan) -> None:
        points = reviewed_points(case, plan.class_map)
        self.notes, self._cells, self._reach = points.notes, points.cells, plan.patch
        self._index = shapely.STRtree(shapely.points(points.cells.xy))

    def touches(self, window: Window) -> bool:
        return bool(self.classes_in(window))

    def classes_in(self, window: Window) -> set[int]:
        near = self._index.query(shapely.box(*window.padded(self._reach).corners))
        return set(self._cells.classes[near].tolist())

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        window = grid.part(column, row, width, height)
        cells = self._cells[np.sort(self._index.query(shapely.box(*window.corners)))]
        x, y = np.floor((cells.xy - window[:2]) / window.downsample).astype(int).T
        own = (x < width) & (y < height)
        classes = np.full((height, width, 1), IGNORE, np.uint8)
        classes[y[own], x[own], 0] = cells.classes[own]
        return classes


class CellClassification(Classification, ObjectTask):
    """Classifies the cell at each given point, from a patch centred on it."""

    spec = OF_CELLS
    aim = "classify cells as"
    legend = LEGEND
    needs_microns = matches_points = True

    def labels(self, case: Case, plan: Plan) -> Labels:
        return CellTargets(case, plan)

    def placing(self, plan: Plan) -> Placing:
        return Placing(round(plan.scale.pixels_in(JITTER_UM)))

    def tile_recipe(self, plan: Plan) -> list[Any]:
        # A cell's surroundings are stored as far as a patch reaches.
        return [plan.labels, plan.patch, plan.options, *self.source_digests]

    def covered_pixels(self, plan: Plan, tiles: PatientTiles) -> int:
        # A cell is one labelled pixel.
        return int(tiles.class_pixels.sum()) * plan.patch**2 // CELLS_SHARING_A_PATCH

    def class_amounts(
        self, plan: Plan, inventory: Inventory, entries: Sequence[Entry], tiles: Sequence[PatientTiles]
    ) -> np.ndarray:
        return foreground_pixels(tiles)

    def centres(self, geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
        return shapely.get_coordinates(geometries)[:, None]

    def classified(self, shapes: pd.DataFrame, scores: np.ndarray, plan: Plan, chained: bool) -> pd.DataFrame:
        names = plan.class_map.names
        scores = scores[:, 0, : len(names)]
        labels = pd.array(np.array(names)[scores.argmax(axis=1)], "str")
        return shapes.assign(label=labels, **probability_columns(scores, names))

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        """Each true cell takes the nearest prediction. Having none within `match_um` is an error of its own."""
        cells, table = reviewed_points(truth, class_map).cells, predicted_table(prediction, class_map)
        found, size = Marks.of(table), len(class_map.names)
        distance, nearest = KDTree(found.xy).query(cells.xy)
        nearest[distance > scoring.match_um / truth.slide.require_mpp()] = len(table)
        given = given_probabilities(table, class_map, prediction.annotations.title)
        return class_counts(
            cells.classes - 1,
            np.append(found.classes - 1, size)[nearest],
            size,
            None if given is None else np.vstack([given, np.zeros(size)])[nearest],
            given_thresholds(prediction.entry.extra, class_map, f"Slide {prediction.entry.slide_id}"),
        )

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_points(truth, prediction, class_map)

    def judged_shapes(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Judged:
        return judge_points(truth, prediction, class_map, scoring.match_um)
