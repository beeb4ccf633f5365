"""A picture of where a prediction and the truth agree."""

import numpy as np
from skimage.segmentation import find_boundaries

from lobule.annotations import IGNORE, AreaRaster, ClassMap
from lobule.cohort.cases import Case
from lobule.frame import Box
from lobule.palette import FALSE, RIGHT, WRONG

SIDE = 768
# The other colours are those of Narayanan et al., figure 3.
UNREVIEWED = (120, 120, 120)
LEGEND = (
    "Green: found. Yellow: false or the wrong class. Magenta: missed. Grey: not reviewed. "
    "Black: predicted outlines."
)


def draw_agreement(case: Case, prediction: Case, class_map: ClassMap, background: bool = True) -> np.ndarray:
    """Without `background`, what has no class counts as not reviewed."""
    truth = case.areas(class_map)
    region = case.extent if truth.reviewed.is_empty else Box.around(truth.reviewed.bounds)
    picture, window = case.slide.thumbnail(SIDE, region)
    true, _ = truth.render(window)
    predicted, objects = AreaRaster(prediction.annotations.shapes, class_map).render(window)
    unreviewed = (true == IGNORE) | ((true == 0) & (not background))
    for where, colour in (
        ((true == predicted) & (true > 0), RIGHT),
        ((true != predicted) & (predicted > 0) & ~unreviewed, FALSE),
        ((true > 0) & (predicted == 0) & ~unreviewed, WRONG),
        (unreviewed, UNREVIEWED),
    ):
        picture[where] = picture[where] * 0.55 + np.array(colour) * 0.45
    picture[find_boundaries(objects, mode="inner")] = 0
    return picture
