"""From a detector's maps to boxes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.annotations import shape_table, write_shapes
from lobule.frame import Window
from lobule.tasks.arrays import Array, library, nonzero, to_numpy
from lobule.tasks.boxes.labels import SIDES, Boxes, without_duplicates
from lobule.tasks.candidates import candidates_file
from lobule.tasks.decoding import DECIMALS, Block, BlockDecoder
from lobule.tasks.plan import Plan

# Thresholds to choose from. The first is the preset, and wins ties.
CANDIDATES = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.95)
SCORE_DECIMALS = 4
# Two windows may each place an object's centre in the other's block, so both keep a box whose centre is
# within this share of its size of theirs.
LEEWAY = 0.1
DUPLICATE_IOU = 0.5


def detections(scores: Array) -> Boxes:
    """The boxes written in a map (height, width, classes and sides), in its pixels."""
    rows, columns = nonzero(scores[..., :-SIDES].any(2))
    each_class, sides = np.hsplit(to_numpy(scores[rows, columns]).astype(float), [-SIDES])
    return Boxes(
        sides + np.column_stack([to_numpy(columns), to_numpy(rows)] * 2),
        each_class.argmax(axis=1) + 1,
        each_class.max(axis=1).round(SCORE_DECIMALS),
    )


class BoxDecoder(BlockDecoder):
    """Turns a detector's maps into rectangles, each found once wherever the seams fall.

    It takes blocks row by row, and holds a box until no later window can reach it.
    """

    def __init__(self, plan: Plan, threshold: float, grid: Window) -> None:
        self.names, self.threshold, self.grid = np.array(plan.class_map.names), threshold, grid
        self.waiting: list[Boxes] = []
        self.weak: list[Boxes] = []
        self.window_top = self.settled_top = 0

    def reduce(self, scores: Array) -> Boxes:
        return detections(library(scores).moveaxis(scores, 0, 2))

    def expected_errors(self, block: Block, scores: Array, reduced: Boxes) -> tuple[float, float]:
        """How many boxes are expected to be false, and how many were found. Those in the margin count too."""
        kept = reduced.scores[reduced.scores >= self.threshold]
        return float((1 - kept).sum()), len(kept)

    def decode(self, block: Block, reduced: Boxes) -> tuple[None, tuple[int, Boxes]]:
        """Every box waits to be joined, with the top of its window."""
        boxes, (rows, columns) = reduced, block.inner
        centres, leeway = boxes.corners[:, :2] + boxes.sizes / 2, LEEWAY * boxes.sizes
        own = (centres + leeway >= (columns.start, rows.start)) & (
            centres - leeway < (columns.stop, rows.stop)
        )
        top = block.row - rows.start
        corners = boxes.corners + [block.column - columns.start, top] * 2
        boxes = replace(boxes, corners=corners.clip(0, [self.grid.width, self.grid.height] * 2))
        return None, (top, boxes[own.all(axis=1) & (boxes.sizes > 0).all(axis=1)])

    def join(self, rest: tuple[int, Boxes]) -> None:
        self.window_top, boxes = rest
        self.waiting.append(boxes)

    def joined(self, last: bool) -> pd.DataFrame:
        done = Boxes.joined()
        if last or self.window_top > self.settled_top:
            self.settled_top = self.window_top
            boxes = without_duplicates(Boxes.joined(*self.waiting), DUPLICATE_IOU)
            settled = last | (boxes.corners[:, 3] <= self.window_top)
            done, self.waiting = boxes[settled], [boxes[~settled]]
            self.weak.append(done[done.scores < self.threshold])
        return self._shapes(done[done.scores >= self.threshold])

    def write_candidates(self, shapes: Path) -> None:
        write_shapes(candidates_file(shapes), self._shapes(Boxes.joined(*self.weak)))

    def _shapes(self, boxes: Boxes) -> pd.DataFrame:
        boxes, grid = boxes[np.lexsort(boxes.corners[:, :2].T)], self.grid
        corners = (boxes.corners * grid.downsample + [grid.x, grid.y] * 2).round(DECIMALS)
        return shape_table(
            replace(boxes, corners=corners).rectangles,
            self.names[boxes.classes - 1].tolist(),
            origin="predicted",
            score=boxes.scores,
        )
