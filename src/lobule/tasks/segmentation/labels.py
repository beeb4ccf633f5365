"""The targets that tiles store for outlines. They hold distances rather than weights, so one set serves any loss."""

import cv2
import numpy as np
import shapely
from scipy import ndimage

from lobule.annotations import IGNORE, LabelledAreas
from lobule.annotations.geometry import PolygonPainter, polygon_parts
from lobule.frame import Box, Window

CLASS, EDGE, GAP, BORDER = range(4)
# Distances, in pixels, are cut off here; the loss's weights have died away well before.
REACH = 20


class AreaTargets:
    """Targets with each pixel's class, and its distances to outlines, as `distance_maps` gives them."""

    def __init__(self, areas: LabelledAreas) -> None:
        self.areas, self.notes = areas, areas.notes
        self._index = shapely.STRtree(areas.objects["geometry"].to_numpy())
        self._classes = areas.objects["class_index"].to_numpy()

    def touches(self, window: Window) -> bool:
        return self.areas.touches(window)

    def classes_in(self, window: Window) -> set[int]:
        return set(self._classes[self._index.query(shapely.box(*window.corners))].tolist())

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        # The margin stops at the image's border, which is not the edge of the objects that it cuts.
        around, inner = grid.surroundings(Box(column, row, width, height), REACH)
        classes, objects = self.areas.render(around)
        return np.dstack([classes, *distance_maps(classes, objects)])[inner]


class BorderTargets(AreaTargets):
    """Adds a fourth target: a band, `width` level-0 pixels wide, inside the outer outlines of one class."""

    def __init__(self, areas: LabelledAreas, index: int, width: float) -> None:
        super().__init__(areas)
        parts, _ = polygon_parts(areas.objects["geometry"].to_numpy()[self._classes == index])
        filled = shapely.polygons(shapely.get_exterior_ring(parts))
        self._index_of_class = index
        self._bands = PolygonPainter(
            polygon_parts(shapely.difference(filled, shapely.buffer(filled, -width)))[0]
        )

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        targets = super().targets(grid, column, row, width, height)
        band = self._bands.paint(grid.part(column, row, width, height)) > 0
        return np.dstack([targets, band & (targets[..., CLASS] == self._index_of_class)])


def distance_maps(classes: np.ndarray, objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The targets EDGE and GAP, from images of class indices and of object numbers.

    EDGE is the distance to the nearest outline, from inside or outside. GAP is the sum of the distances to the two
    nearest objects, each shrunk by a pixel so that touching ones have a gap too (Ronneberger et al. 2015).
    """
    depth = np.zeros(classes.shape, np.float32)
    nearest, second = (np.full(classes.shape, REACH + 1, np.float32) for _ in range(2))
    for number, place in enumerate(ndimage.find_objects(objects), 1):
        if place is None:
            continue
        near = tuple(slice(max(0, span.start - REACH), span.stop + REACH) for span in place)
        inside = objects[near] == number
        # Where review stops, the object need not.
        own_depth = _distance_to_false(inside | (classes[near] == IGNORE))
        np.copyto(depth[near], own_depth, where=inside)
        away = np.where(inside, np.clip(2 - own_depth, 0, 1), _distance_to_false(~inside) + 1)
        np.minimum(second[near], np.maximum(nearest[near], away), out=second[near])
        np.minimum(nearest[near], away, out=nearest[near])
    edge = np.where(objects > 0, depth, nearest - 1)
    gap = np.where(nearest > 0, nearest + second, REACH)
    return np.minimum(edge, REACH).round().astype(np.uint8), np.minimum(gap, REACH).round().astype(np.uint8)


def _distance_to_false(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
