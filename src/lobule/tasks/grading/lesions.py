"""A slide's graded lesions, and the crops that show them."""

import numpy as np
import pandas as pd
import shapely
from scipy.stats import qmc

from lobule.annotations import IGNORE, ClassMap, classified
from lobule.cohort.cases import Case
from lobule.frame import Window
from lobule.slides import Slide
from lobule.tasks.plan import Plan

# The share of a case's readers who gave its consensus. With three readers, its thirds are their number.
AGREEMENT, AGREEMENT_LEVELS = "reader_agreement", 3
# Crops of a lesion that fits in one still vary by this share of their side.
LEAST_PLAY = 1 / 8


def graded_lesions(case: Case, class_map: ClassMap) -> pd.DataFrame:
    """A grade speaks for its own outline, so no region of interest is needed."""
    shapes = case.own(classified(case.annotations.shapes, class_map, "areas", case.annotations.title))
    return shapes[(shapes["class_index"] > 0) & (shapes["class_index"] != IGNORE)].reset_index(drop=True)


def agreement_level(shares: np.ndarray) -> np.ndarray:
    """From 1; 0 where it isn't known."""
    return np.ceil(np.nan_to_num(shares) * AGREEMENT_LEVELS - 1e-3).clip(0, AGREEMENT_LEVELS).astype(np.uint8)


def centre_boxes(geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
    """Corners of the boxes in which a crop's centre keeps it within its lesion's box and margin."""
    bounds, side = shapely.bounds(geometries), plan.patch * plan.scale.downsample(slide)
    middles, sizes = (bounds[:, :2] + bounds[:, 2:]) / 2, bounds[:, 2:] - bounds[:, :2]
    # However wide the margin, a crop's centre stays over the lesion's box, or it might show only a neighbour.
    play = np.minimum(sizes + 2 * plan.options["margin_um"] / slide.require_mpp() - side, sizes)
    play = np.maximum(play, LEAST_PLAY * side)
    return np.hstack([middles - play / 2, middles + play / 2])


def crop_centres(geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
    """(lesion, crop, 2). Evenly scattered and always the same, so that a lesion's grade doesn't depend on a draw."""
    boxes = centre_boxes(geometries, plan, slide)[:, None]
    spread = (qmc.Halton(2, scramble=False).random(int(plan.options["crops"])) + 0.5) % 1
    return boxes[..., :2] + spread * (boxes[..., 2:] - boxes[..., :2])


class LesionTargets:
    """Where a crop may be centred: its lesion's grade and level of agreement. The rest is its surroundings."""

    def __init__(self, case: Case, plan: Plan) -> None:
        lesions = graded_lesions(case, plan.class_map)
        shares = lesions[AGREEMENT].to_numpy(float) if AGREEMENT in lesions else np.zeros(len(lesions))
        self.notes: list[str] = []
        self._values = np.column_stack([lesions["class_index"], agreement_level(shares)])
        self._boxes = centre_boxes(lesions["geometry"].to_numpy(), plan, case.slide)
        self._index, self._reach = shapely.STRtree(shapely.box(*self._boxes.T)), plan.patch

    def touches(self, window: Window) -> bool:
        return bool(self.classes_in(window))

    def classes_in(self, window: Window) -> set[int]:
        return set(
            self._values[self._index.query(shapely.box(*window.padded(self._reach).corners)), 0].tolist()
        )

    def planes(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        window = grid.part(column, row, width, height)
        planes = np.full((height, width, 2), (IGNORE, 0), np.uint8)
        near = np.sort(self._index.query(shapely.box(*window.corners)))
        boxes = (
            ((self._boxes[near] - [window.x, window.y] * 2) / window.downsample)
            .round()
            .clip(min=0)
            .astype(int)
        )
        for lesion in np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1), kind="stable"):
            left, top, right, bottom = boxes[lesion]
            planes[top:bottom, left:right] = self._values[near[lesion]]
        return planes
