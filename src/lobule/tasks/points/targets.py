"""The label planes that tiles store: the class near each cell, and the distance to the nearest one."""

import numpy as np
import shapely
from scipy import ndimage

from lobule.annotations import IGNORE, ClassMap
from lobule.annotations.geometry import polygon_parts
from lobule.annotations.scanline import PolygonPainter
from lobule.cohort.cases import Case
from lobule.frame import Box, Window
from lobule.tasks.points.reviewed import reviewed_points

CLASS, DISTANCE = range(2)
# The distance plane counts sixteenths of a pixel, and so reaches 16 px.
STEPS_PER_PIXEL = REACH = 16
# Half a pixel's diagonal: every point has a pixel this near.
AT_POINT = 0.75 * STEPS_PER_PIXEL
CLASS_RADIUS_UM = 3.0


class PointTargets:
    def __init__(self, case: Case, class_map: ClassMap) -> None:
        points = reviewed_points(case, class_map)
        self.notes, self._slide = points.notes, case.slide
        self._xy = np.concatenate([points.cells.xy, points.doubtful.xy])
        self._classes = np.concatenate([points.cells.classes, points.doubtful.classes])
        self._index = shapely.STRtree(shapely.points(self._xy))
        self._complete = PolygonPainter(polygon_parts(points.complete)[0])

    def touches(self, window: Window) -> bool:
        return self._complete.touches(window) or bool(self.classes_in(window))

    def classes_in(self, window: Window) -> set[int]:
        return set(self._classes[self._index.query(shapely.box(*window.corners))].tolist()) - {IGNORE}

    def planes(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        around, inner = grid.surroundings(Box(column, row, width, height), REACH)
        classes = np.where(self._complete.paint(around) > 0, 0, IGNORE)
        distance = np.full(classes.shape, float(REACH))
        near = np.sort(self._index.query(shapely.box(*around.corners)))
        if len(near):
            yx = ((self._xy[near] - around[:2]) / around.downsample)[:, ::-1]
            owner = np.full(classes.shape, -1)
            owner[tuple(yx.astype(int).clip(0, np.array(classes.shape) - 1).T)] = np.arange(len(near))
            nearest = owner[
                tuple(ndimage.distance_transform_edt(owner < 0, return_distances=False, return_indices=True))
            ]
            distance = np.hypot(*(np.indices(classes.shape) + 0.5 - np.moveaxis(yx[nearest], 2, 0)))
            radius = max(1.0, CLASS_RADIUS_UM / self._slide.require_mpp() / around.downsample)
            classes = np.where(distance <= radius, self._classes[near][nearest], classes)
        return np.dstack([classes, (distance * STEPS_PER_PIXEL).round().clip(max=255)]).astype(np.uint8)[
            inner
        ]
