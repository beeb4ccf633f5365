"""A picture of the boxes that were found, false and missed."""

import cv2
import numpy as np

from lobule.annotations import IGNORE, ClassMap
from lobule.cohort.cases import Case
from lobule.frame import Box
from lobule.palette import FALSE, RIGHT, WRONG
from lobule.tasks.boxes.reviewed import compare_slide
from lobule.tasks.segmentation.overlay import SIDE, UNREVIEWED

LEGEND = "Green: found. Yellow: false or the wrong class. Magenta: missed. Grey: not reviewed."


def draw_boxes(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    truth, compared = case.areas(class_map), compare_slide(case, prediction, class_map)
    region = case.extent if truth.reviewed.is_empty else Box.around(truth.reviewed.bounds)
    picture, window = case.slide.thumbnail(SIDE, region)
    unreviewed = truth.render(window)[0] == IGNORE
    picture[unreviewed] = picture[unreviewed] * 0.55 + np.array(UNREVIEWED) * 0.45

    for index in range(1, len(class_map.names) + 1):
        right, false, wanted, found = compared.verdicts(index)
        for boxes, colour in (
            (compared.true[found & ~compared.true_complete], RIGHT),
            (compared.predicted[right & compared.reported], RIGHT),
            (compared.predicted[false & compared.reported], FALSE),
            (compared.true[wanted & ~found], WRONG),
        ):
            corners = (boxes.corners - [window.x, window.y] * 2) / window.downsample
            for left, top, right_side, bottom in corners.round().astype(int).tolist():
                cv2.rectangle(picture, (left, top), (right_side, bottom), colour, 2)
    return picture
