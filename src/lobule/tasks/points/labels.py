"""A slide's reviewed points, and the targets that tiles store for them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely
from scipy import ndimage

from lobule.annotations import IGNORE, ClassMap, classified, find_review
from lobule.annotations.geometry import PolygonPainter, polygon_parts
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.frame import Box, Window

CLASS, DISTANCE = range(2)
# The distance channel counts sixteenths of a pixel, and so reaches 16 px.
STEPS_PER_PIXEL = REACH = 16
# Half a pixel's diagonal: every point has a pixel this near.
AT_POINT = 0.75 * STEPS_PER_PIXEL
CLASS_RADIUS_UM = 3.0


@dataclass(frozen=True)
class Marks:
    """Points, as level-0 positions (n, 2) and class indices."""

    xy: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(cls, points: pd.DataFrame) -> "Marks":
        """The points of a table of shapes that has a `class_index`."""
        return cls(shapely.get_coordinates(points["geometry"].to_numpy()), points["class_index"].to_numpy())

    def __getitem__(self, rows: np.ndarray) -> "Marks":
        return Marks(self.xy[rows], self.classes[rows])

    def inside(self, area: shapely.Geometry) -> np.ndarray:
        """Whether each point lies in an area."""
        shapely.prepare(area)
        return shapely.intersects_xy(area, *self.xy.T)


@dataclass(frozen=True)
class ReviewedPoints:
    """A slide's true points, and where their absence means that there is no cell."""

    cells: Marks
    """The points of foreground classes, each where its class was searched for."""
    doubtful: Marks
    """Points mapped to `ignore`. Finding one is neither right nor wrong."""
    complete: shapely.Geometry
    """Where every class was searched for, so that no point means no cell."""
    notes: list[str]


def reviewed_points(case: Case, class_map: ClassMap) -> ReviewedPoints:
    """A slide's true points under these classes. They are worked out once for each case."""
    return case.once(("points", class_map.to_json()), lambda: _reviewed_points(case, class_map))


def _reviewed_points(case: Case, class_map: ClassMap) -> ReviewedPoints:
    annotations = case.annotations
    review = find_review(
        annotations, class_map, case.slide, "points", region=case.extent, unmarked=case.reading.unmarked
    )
    areas = of_kind(annotations.shapes, "areas")
    ignored_labels = [label for label in areas["label"].unique() if class_map.index(label) == IGNORE]
    ignored = shapely.union_all(areas["geometry"][areas["label"].isin(ignored_labels)].to_numpy())
    marks = Marks.of(classified(annotations.shapes, class_map, "points", annotations.title))
    counted = np.zeros(len(marks.xy), bool)
    for index, searched in enumerate(review.searched[1:], 1):
        counted |= (marks.classes == index) & marks.inside(searched)
    cells = marks[counted & ~marks.inside(ignored)]
    return ReviewedPoints(
        cells, marks[marks.classes == IGNORE], review.complete - ignored, list(review.notes)
    )


def predicted_points(prediction: Case, class_map: ClassMap) -> Marks:
    """The predicted points of foreground classes."""
    return Marks.of(predicted_table(prediction, class_map))


def predicted_table(prediction: Case, class_map: ClassMap) -> pd.DataFrame:
    """The same as a table of shapes, with any further columns such as `score`."""
    annotations = prediction.annotations
    if annotations.labels("areas") and not annotations.labels("points"):
        raise UserError(f"{annotations.title} holds outlines and no points. Score it with task=segmentation.")
    points = classified(annotations.shapes, class_map, "points", annotations.title)
    return points[(points["class_index"] > 0) & (points["class_index"] != IGNORE)]


class PointTargets:
    """Targets with the class near each cell, and the distance to the nearest one."""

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

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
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
