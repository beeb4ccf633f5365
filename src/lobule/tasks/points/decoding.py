"""From a map of scores to points."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table, write_shapes
from lobule.frame import Window
from lobule.tasks.arrays import (
    Array,
    beside,
    blurred,
    dilated,
    gaussian,
    library,
    nonzero,
    squares_round,
    to_numpy,
)
from lobule.tasks.base import Thresholds
from lobule.tasks.candidates import candidates_file
from lobule.tasks.decoding import DECIMALS, Block, BlockDecoder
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
# On a flat map every pixel may be a top, and each takes a kilobyte to look at.
PIXELS_AT_ONCE = 2**15


class Tops(NamedTuple):
    """The pixels of a map that are at least as high as any near them, and each class's smoothed score there."""

    rows: np.ndarray
    columns: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, scores: Array, plan: Plan, threshold: float, smoothing: float) -> "Tops":
        """Find those above `threshold` in a map (class, height, width), on its device."""
        sigma, arrays = plan.scale.pixels_in(smoothing), library(scores)
        heights = blurred(sum(scores[1:], scores[0]), sigma)
        # Few pixels are as high as their four neighbours, and only those are looked at further.
        rows, columns = nonzero((heights > threshold) & (heights == dilated(heights)))
        radius = max(1, round(plan.scale.pixels_in(SEPARATION_UM)))
        disc = beside(heights, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2) > 0)
        taps, parts = gaussian(sigma), []
        blur = beside(heights, np.outer(taps, taps))
        for start in range(0, max(1, len(rows)), PIXELS_AT_ONCE):
            y, x = rows[start : start + PIXELS_AT_ONCE], columns[start : start + PIXELS_AT_ONCE]
            is_top = (squares_round(heights, y, x, radius)[:, disc] <= heights[y, x][:, None]).all(1)
            y, x = y[is_top], x[is_top]
            squares = (squares_round(each, y, x, len(taps) // 2) for each in scores)
            parts.append((y, x, arrays.stack([arrays.einsum("pyx,yx->p", each, blur) for each in squares])))
        return cls(*(to_numpy(arrays.concatenate(part, -1)) for part in zip(*parts, strict=True)))

    def peaks(self) -> tuple[Marks, np.ndarray]:
        """Cells at pixel centres, and their heights. A flat top is one cell."""
        width = self.columns.max(initial=0) + 2
        places = self.rows * width + self.columns
        xy, scores = np.column_stack([self.columns, self.rows]), self.scores
        if np.isin(places[:, None] + [1, width - 1, width, width + 1], places, kind="sort").any():
            mask = np.zeros((self.rows.max() + 1, width), np.uint8)
            mask[self.rows, self.columns] = 1
            tops = cv2.connectedComponents(mask)[1][self.rows, self.columns]
            _, first, sizes = np.unique(tops, return_index=True, return_counts=True)
            xy = np.column_stack([np.bincount(tops, along)[1:] / sizes for along in xy.T])
            scores = scores[:, first]
        return Marks(xy + 0.5, scores.argmax(axis=0) + 1), scores.sum(axis=0)


def find_peaks(
    scores: np.ndarray, plan: Plan, threshold: float, smoothing: float = SMOOTHING_UM
) -> tuple[Marks, np.ndarray]:
    """The peaks of a map (height, width, class) above `threshold`, as cells at pixel centres, and their heights."""
    return Tops.of(np.moveaxis(scores, 2, 0), plan, threshold, smoothing).peaks()


class PeakDecoder(BlockDecoder):
    """Turns each peak of the map into a point."""

    def __init__(self, plan: Plan, thresholds: Thresholds, grid: Window) -> None:
        self.plan, self.thresholds, self.grid = plan, thresholds, grid
        self.weak = [np.empty((0, 4))]

    def reduce(self, scores: Array) -> Tops:
        lowest = min(self.thresholds["peak"], LOWEST_PEAK if self.keeps_candidates else 1)
        return Tops.of(scores, self.plan, lowest, self.thresholds[SMOOTHING])

    def expected_errors(self, block: Block, scores: Array, reduced: Tops) -> tuple[float, float]:
        """How many cells are expected to be false or of another class, and how many were found.

        A peak at the threshold is taken to be as likely false as true, and one twice as high to be true.
        """
        (rows, columns), threshold = block.inner, self.thresholds["peak"]
        heights = reduced.scores.sum(axis=0)
        own = (heights > threshold) & (reduced.rows >= rows.start) & (reduced.rows < rows.stop)
        own &= (reduced.columns >= columns.start) & (reduced.columns < columns.stop)
        is_right = reduced.scores.max(axis=0, initial=0)[own] / np.maximum(heights[own], 2 * threshold)
        return float((1 - is_right).sum()), float(own.sum())

    def decode(self, block: Block, reduced: Tops) -> tuple[pd.DataFrame, np.ndarray]:
        (cells, heights), (rows, columns) = reduced.peaks(), block.inner
        xy = cells.xy - (columns.start, rows.start)
        own = ((xy >= 0) & (xy < (columns.stop - columns.start, rows.stop - rows.start))).all(axis=1)
        peaks = np.column_stack([xy + np.array([block.column, block.row]), cells.classes, heights])
        strong = heights > self.thresholds["peak"]
        return self._shapes(peaks[own & strong]), peaks[own & ~strong]

    def join(self, rest: np.ndarray) -> None:
        self.weak.append(rest)

    def joined(self, last: bool) -> None:
        """A point lies in one block."""

    def write_candidates(self, shapes: Path) -> None:
        write_shapes(candidates_file(shapes), self._shapes(np.concatenate(self.weak)))

    def _shapes(self, found: np.ndarray) -> pd.DataFrame:
        found, grid = found[np.lexsort(found[:, :2].T)], self.grid
        points = shapely.points((found[:, :2] * grid.downsample + grid[:2]).round(DECIMALS))
        labels = pd.array(self.plan.class_map.names, "str").take(found[:, 2].astype(int) - 1)
        return shape_table(points, labels, origin="predicted", score=found[:, 3].round(3))
