"""A picture of true and predicted grades."""

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.palette import FALSE, RIGHT, WRONG

SIDE = 768
LEGEND = (
    "Each lesion shows its true grade, then the predicted one. "
    "Green is right, yellow one step off, and magenta further off or not graded."
)


def draw_lesions(
    case: Case, lesions: pd.DataFrame, grades: np.ndarray, partner: np.ndarray, class_map: ClassMap
) -> np.ndarray:
    picture, window = case.slide.thumbnail(SIDE, case.extent)
    boxes = (shapely.bounds(lesions["geometry"].to_numpy()) - [window.x, window.y] * 2) / window.downsample
    names = (*class_map.names, "none")
    for box, true, predicted in zip(
        boxes.astype(int).tolist(), lesions["class_index"] - 1, np.append(grades, -1)[partner], strict=True
    ):
        colour = WRONG if predicted < 0 else {0: RIGHT, 1: FALSE}.get(abs(true - predicted), WRONG)
        cv2.rectangle(picture, box[:2], box[2:], colour, 2)
        text, corner = f"{names[true]} > {names[predicted]}", (box[0] + 4, box[1] + 16)
        (width, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1)
        cv2.rectangle(picture, box[:2], (corner[0] + width + 4, corner[1] + 5), colour, cv2.FILLED)
        cv2.putText(picture, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    return picture
