"""A picture of true and predicted cells."""

import cv2
import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.frame import Box
from lobule.palette import colour_of
from lobule.tasks.points.reviewed import predicted_points, reviewed_points

SIDE = 768
LEGEND = (
    "Rings are true cells, and dots predicted. Classes, in order, are green, yellow, cyan, orange and blue."
)


def draw_points(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    """At most `SIDE` level-0 pixels across, around the middle cell, since single cells must be visible."""
    truth, extent = reviewed_points(case, class_map).cells, case.extent
    middle = truth.xy[len(truth.xy) // 2] if len(truth.xy) else extent[:2]
    last = np.maximum(extent[:2], np.array(extent.corners[2:]) - SIDE)
    x, y = np.clip(np.array(middle) - SIDE // 2, extent[:2], last).astype(int).tolist()
    picture, window = case.slide.thumbnail(SIDE, Box(x, y, SIDE, SIDE).within(extent))
    for marks, radius, thickness in ((truth, 6, 1), (predicted_points(prediction, class_map), 2, cv2.FILLED)):
        places = marks.xy - window[:2]
        visible = ((places >= 0) & (places < SIDE)).all(axis=1)
        for place, index in zip(places[visible].astype(int).tolist(), marks.classes[visible], strict=True):
            cv2.circle(picture, place, radius, colour_of(index - 1), thickness, cv2.LINE_AA)
    return picture
