"""A slide's true and predicted boxes, and which of them lie where someone looked."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import IGNORE, Annotations, ClassMap, classified, read_annotations
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed
from lobule.tasks.boxes.decoding import candidates_file
from lobule.tasks.boxes.matching import Boxes
from lobule.tasks.boxes.scoring import Comparison


def compare_slide(case: Case, prediction: Case, class_map: ClassMap) -> Comparison:
    truth = case.areas(class_map)
    searched, complete = shapely.union_all(truth.review.searched), truth.review.complete & truth.reviewed
    true, outlines = _boxes(truth.objects.assign(score=np.nan), searched)
    reported = _predictions(prediction.annotations, class_map).assign(reported=True)
    files = [file for file in map(candidates_file, prediction.entry.annotations) if file.is_file()]
    weak = [_predictions(read_annotations(file, case.slide), class_map) for file in files]
    predicted, shapes = _boxes(pd.concat([reported, *(one.assign(reported=False) for one in weak)]), searched)
    return Comparison(
        true,
        _mostly_in(outlines, truth.reviewed),
        _mostly_in(outlines, complete),
        predicted,
        _mostly_in(shapes, complete),
        shapes["reported"].to_numpy(bool),
    )


def _predictions(annotations: Annotations, class_map: ClassMap) -> pd.DataFrame:
    if annotations.labels("points") and not annotations.labels("areas"):
        raise UserError(
            f"{annotations.title} holds points and no boxes or outlines. Score it with task=points."
        )
    shapes = classified(annotations.shapes, class_map, "areas", annotations.title)
    shapes = shapes[(shapes["class_index"] > 0) & (shapes["class_index"] != IGNORE)]
    column = next((name for name in shapes if name.casefold() == "score"), None)
    scores = pd.to_numeric(shapes[column], errors="coerce") if column else np.nan
    shapes = shapes[["id", "geometry", "class_index"]].assign(score=scores)
    if len(strange := shapes["id"][(shapes["score"] < 0) | (shapes["score"] > 1)]):
        raise UserError(
            f"{annotations.title}, shape {listed(strange)}: a `score` must be from 0 to 1. Rescale or remove it."
        )
    return shapes


def _boxes(shapes: pd.DataFrame, searched: shapely.Geometry) -> tuple[Boxes, pd.DataFrame]:
    """The boxes of what reaches into `searched`, cut at its edge, since an annotator may have stopped there."""
    parts = _parts_in(shapes, searched)
    inside = shapely.area(parts) > 0
    shapes = shapes[inside]
    classes, scores = shapes["class_index"].to_numpy(int), shapes["score"].to_numpy(float)
    return Boxes(shapely.bounds(parts[inside]), classes, scores), shapes


def _mostly_in(shapes: pd.DataFrame, area: shapely.Geometry) -> np.ndarray:
    return 2 * shapely.area(_parts_in(shapes, area)) >= shapely.area(shapes["geometry"].to_numpy())


def _parts_in(shapes: pd.DataFrame, area: shapely.Geometry) -> np.ndarray:
    parts = shapes["geometry"].to_numpy().copy()
    shapely.prepare(area)
    parts[~shapely.intersects(area, parts)] = shapely.Polygon()
    # An area may have as many pieces as there are shapes, and each shape needs only those near it.
    pieces = shapely.STRtree(shapely.get_parts(area))
    for row in np.flatnonzero(~shapely.covers(area, parts) & ~shapely.is_empty(parts)):
        near = pieces.geometries[pieces.query(parts[row])]
        parts[row] = shapely.union_all(shapely.intersection(parts[row], near))
    return parts
