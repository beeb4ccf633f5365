"""A picture of true and predicted cells."""

import cv2
import numpy as np
import shapely

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.evaluation.matching import match_points
from lobule.frame import Box
from lobule.palette import FALSE, RIGHT, WRONG
from lobule.tasks.points.reviewed import predicted_points, reviewed_points

SIDE, MATCH_UM, WRONG_CLASS = 768, 3.0, (0, 220, 255)
LEGEND = (
    "Green dots are cells found, cyan ones found but given the wrong class, and yellow ones false. "
    "Magenta rings are missed cells. The picture matches within 3 µm."
)


def draw_points(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    """At most `SIDE` level-0 pixels across, around the middle cell, since single cells must be visible."""
    reviewed = reviewed_points(case, class_map)
    truth, extent = reviewed.cells, case.extent
    middle = truth.xy[len(truth.xy) // 2] if len(truth.xy) else extent[:2]
    last = np.maximum(extent[:2], np.array(extent.corners[2:]) - SIDE)
    x, y = np.clip(np.array(middle) - SIDE // 2, extent[:2], last).astype(int).tolist()
    picture, window = case.slide.thumbnail(SIDE, Box(x, y, SIDE, SIDE).within(extent))
    found = predicted_points(prediction, class_map)
    truth, found = (marks[marks.inside(shapely.box(*window.corners))] for marks in (truth, found))
    partner = match_points(truth.xy, found.xy, MATCH_UM / case.slide.require_mpp())
    matched, agree = partner >= 0, truth.classes == np.append(found.classes, 0)[partner]
    false = found.inside(reviewed.complete) & ~np.isin(np.arange(len(found.xy)), partner)
    for places, colour, radius, thickness in (
        (found.xy[partner[agree]], RIGHT, 3, cv2.FILLED),
        (found.xy[partner[matched & ~agree]], WRONG_CLASS, 3, cv2.FILLED),
        (found.xy[false], FALSE, 3, cv2.FILLED),
        (truth.xy[~matched], WRONG, 6, 2),
    ):
        for place in (places - window[:2]).astype(int).tolist():
            cv2.circle(picture, place, radius, colour, thickness, cv2.LINE_AA)
    return picture
