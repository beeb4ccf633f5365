"""Boxes as arrays, and which of them are the same object."""

from dataclasses import dataclass

import numpy as np
import shapely

SIDES = 4


@dataclass(frozen=True)
class Boxes:
    corners: np.ndarray
    """A row of left, top, right and bottom for each."""
    classes: np.ndarray
    scores: np.ndarray
    """NaN where there is none."""

    @classmethod
    def unscored(cls, corners: np.ndarray, classes: np.ndarray) -> "Boxes":
        return cls(corners, classes, np.full(len(classes), np.nan))

    @classmethod
    def joined(cls, *parts: "Boxes") -> "Boxes":
        return cls(
            np.concatenate([np.empty((0, SIDES)), *(part.corners for part in parts)]),
            np.concatenate([np.empty(0, int), *(part.classes for part in parts)]),
            np.concatenate([np.empty(0), *(part.scores for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, rows: np.ndarray) -> "Boxes":
        return Boxes(self.corners[rows], self.classes[rows], self.scores[rows])

    @property
    def sizes(self) -> np.ndarray:
        return self.corners[:, 2:] - self.corners[:, :2]

    @property
    def rectangles(self) -> np.ndarray:
        return shapely.box(*self.corners.T)


def overlapping(first: Boxes, second: Boxes, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of each pair whose intersection over union is above `least`, and that ratio."""
    ours, theirs = shapely.STRtree(second.rectangles).query(first.rectangles)
    a, b = first[ours], second[theirs]
    common = np.prod(
        np.minimum(a.corners, b.corners)[:, 2:] - np.maximum(a.corners, b.corners)[:, :2], axis=1
    )
    iou = common / (a.sizes.prod(axis=1) + b.sizes.prod(axis=1) - common)
    return ours[iou > least], theirs[iou > least], iou[iou > least]


def match_boxes(predicted: Boxes, true: Boxes, least: float) -> np.ndarray:
    """Each prediction's true box, or -1. From the highest score down, each takes the best that is left."""
    ours, theirs, iou = overlapping(predicted, true, least)
    order = np.lexsort((-iou, -np.nan_to_num(predicted.scores[ours])))
    partners, taken = np.full(len(predicted), -1), np.zeros(len(true), bool)
    for row, partner in zip(ours[order].tolist(), theirs[order].tolist(), strict=True):
        if partners[row] < 0 and not taken[partner]:
            partners[row], taken[partner] = partner, True
    return partners


def without_duplicates(boxes: Boxes, least: float) -> Boxes:
    """Non-maximum suppression, in time that grows with the overlaps rather than with all pairs."""
    boxes = boxes[np.argsort(-boxes.scores, kind="stable")]
    better, worse, _ = overlapping(boxes, boxes, least)
    kept = np.ones(len(boxes), bool)
    for one, other in sorted(zip(better.tolist(), worse.tolist(), strict=True)):
        if one < other and kept[one]:
            kept[other] = False
    return boxes[kept]
