"""From a map of scores to points."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table, write_shapes
from lobule.frame import Window
from lobule.tasks.base import Thresholds
from lobule.tasks.candidates import candidates_file
from lobule.tasks.plan import Plan
from lobule.tasks.points.labels import Marks

# No two nuclei have their centres closer than this.
SEPARATION_UM = 2.0
# Thresholds to choose from. The first is the preset, and wins ties.
CANDIDATES = (0.25, 0.225, 0.275, 0.2, 0.3, 0.15, 0.35, 0.1, 0.4)
# Peaks under the threshold are kept down to this height, for the FROC curve.
LOWEST_PEAK = 0.05
# Kept with a model's threshold, which holds only for it.
SMOOTHING, SMOOTHING_UM = "smoothing_um", 1.0


def find_peaks(
    scores: np.ndarray, plan: Plan, threshold: float, smoothing: float = SMOOTHING_UM
) -> tuple[Marks, np.ndarray]:
    """The peaks of a map (height, width, class) above `threshold`, as cells at pixel centres, and their heights."""
    smooth = np.atleast_3d(
        cv2.GaussianBlur(np.ascontiguousarray(scores), (0, 0), plan.scale.pixels_in(smoothing))
    )
    heights = smooth.sum(axis=2)
    side = 2 * max(1, round(plan.scale.pixels_in(SEPARATION_UM))) + 1
    tops = (heights > threshold) & (
        heights == cv2.dilate(heights, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))
    )
    # A flat top is one cell.
    centres = cv2.connectedComponentsWithStats(tops.view(np.uint8))[3][1:]
    columns, rows = centres.astype(int).T
    return Marks(centres + 0.5, smooth[rows, columns].argmax(axis=1) + 1), heights[rows, columns]


class PeakDecoder:
    """Turns each peak of the map into a point."""

    def __init__(self, plan: Plan, thresholds: Thresholds, grid: Window) -> None:
        self.plan, self.thresholds, self.grid = plan, thresholds, grid
        self.found, self.weak = [np.empty((0, 4))], [np.empty((0, 4))]

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        threshold = self.thresholds["peak"]
        cells, heights = find_peaks(
            scores, self.plan, min(threshold, LOWEST_PEAK), self.thresholds[SMOOTHING]
        )
        rows, columns = inner
        xy = cells.xy - (columns.start, rows.start)
        own = ((xy >= 0) & (xy < (columns.stop - columns.start, rows.stop - rows.start))).all(axis=1)
        peaks = np.column_stack([xy + np.array([column, row]), cells.classes, heights])
        self.found.append(peaks[own & (heights > threshold)])
        self.weak.append(peaks[own & (heights <= threshold)])

    def take(self, last: bool) -> pd.DataFrame:
        found, self.found = np.concatenate(self.found), self.found[:1]
        return self._shapes(found)

    def write_candidates(self, shapes: Path) -> None:
        write_shapes(candidates_file(shapes), self._shapes(np.concatenate(self.weak)))

    def _shapes(self, found: np.ndarray) -> pd.DataFrame:
        x, y, classes, heights = found[np.lexsort((found[:, 0], found[:, 1]))].T
        grid, names = self.grid, np.array(self.plan.class_map.names)
        points = shapely.points(grid.x + x * grid.downsample, grid.y + y * grid.downsample)
        return shape_table(
            points, names[classes.astype(int) - 1].tolist(), origin="predicted", score=heights.round(3)
        )
