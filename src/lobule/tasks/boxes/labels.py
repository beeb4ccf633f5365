"""Boxes as arrays, and the targets that tiles store for them.

The targets number the objects, so that their boxes can be read from a patch however it was warped.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage
from skimage.measure import label

from lobule.annotations import IGNORE, LabelledAreas
from lobule.annotations.geometry import PolygonPainter
from lobule.frame import Window
from lobule.tasks.segmentation.labels import AreaTargets

SIDES = 4

CLASS, OBJECT_CLASS, LOW_BYTE, HIGH_BYTE = range(4)
# In pixels. What a patch's edge cuts thinner than this can't be told from anything else.
THINNEST = 4


@dataclass(frozen=True)
class Boxes:
    """Boxes with their class indices and scores."""

    corners: np.ndarray
    """A row of left, top, right and bottom for each."""
    classes: np.ndarray
    scores: np.ndarray
    """NaN where there is none."""

    @classmethod
    def unscored(cls, corners: np.ndarray, classes: np.ndarray) -> "Boxes":
        """Boxes that have no score, such as the true ones."""
        return cls(corners, classes, np.full(len(classes), np.nan))

    @classmethod
    def joined(cls, *parts: "Boxes") -> "Boxes":
        """All these boxes as one set."""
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


class BoxTargets(AreaTargets):
    """Each object's class and number, painted over its convex hull, which has the same box and is in one piece."""

    def __init__(self, areas: LabelledAreas) -> None:
        super().__init__(areas)
        hulls = shapely.convex_hull(areas.objects["geometry"].to_numpy())
        largest_first = np.argsort(-shapely.area(hulls), kind="stable")
        self._hulls = PolygonPainter(hulls[largest_first])
        self._class_of = np.append(0, areas.objects["class_index"].to_numpy()[largest_first])

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        window = grid.part(column, row, width, height)
        numbers = self._hulls.paint(window)
        targets = self.areas.render(window)[0], self._class_of[numbers], numbers % 256, numbers // 256 % 256
        return np.dstack([channel.astype(np.uint8) for channel in targets])


def boxes_in(targets: np.ndarray) -> tuple[Boxes, np.ndarray]:
    """A patch's objects, as far as they are visible, and the mask of pixels about which nothing is known."""
    unreviewed, classes = targets[..., CLASS] == IGNORE, targets[..., OBJECT_CLASS]
    keys = targets[..., OBJECT_CLASS:] @ np.array([1, 1 << 8, 1 << 16])
    # An object mirrored at the image's edge is there twice, with one number.
    pieces = label(keys * (classes != IGNORE), connectivity=2)
    corners, found = [], []
    for number, place in enumerate(ndimage.find_objects(pieces), 1):
        inside, (rows, columns) = pieces[place] == number, place
        if min(inside.shape) < THINNEST or unreviewed[place][inside].mean() > 0.5:
            unreviewed[place] |= inside
        else:
            corners.append((columns.start, rows.start, columns.stop, rows.stop))
            found.append(classes[place][inside][0])
    return Boxes.unscored(np.array(corners, float).reshape(-1, SIDES), np.array(found, int)), unreviewed
