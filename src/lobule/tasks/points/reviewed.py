"""A slide's points, and where their absence means something."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import IGNORE, ClassMap, classified, find_review
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.errors import UserError


@dataclass(frozen=True)
class Marks:
    """Level-0 positions (n, 2) and class indices."""

    xy: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(cls, points: pd.DataFrame) -> "Marks":
        return cls(shapely.get_coordinates(points["geometry"].to_numpy()), points["class_index"].to_numpy())

    def __getitem__(self, rows: np.ndarray) -> "Marks":
        return Marks(self.xy[rows], self.classes[rows])

    def inside(self, area: shapely.Geometry) -> np.ndarray:
        shapely.prepare(area)
        return shapely.intersects_xy(area, *self.xy.T)


@dataclass(frozen=True)
class ReviewedPoints:
    cells: Marks
    """The points of foreground classes, each where its class was searched for."""
    doubtful: Marks
    """Points mapped to `ignore`. Finding one is neither right nor wrong."""
    complete: shapely.Geometry
    """Where every class was searched for, so that no point means no cell."""
    notes: list[str]


def reviewed_points(case: Case, class_map: ClassMap) -> ReviewedPoints:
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
    return Marks.of(predicted_table(prediction, class_map))


def predicted_table(prediction: Case, class_map: ClassMap) -> pd.DataFrame:
    annotations = prediction.annotations
    if annotations.labels("areas") and not annotations.labels("points"):
        raise UserError(f"{annotations.title} holds outlines and no points. Score it with task=segmentation.")
    points = classified(annotations.shapes, class_map, "points", annotations.title)
    return points[(points["class_index"] > 0) & (points["class_index"] != IGNORE)]
