"""Label planes that number the objects, so that their boxes can be read from a patch however it was warped."""

import numpy as np
import shapely
from scipy import ndimage
from skimage.measure import label

from lobule.annotations import IGNORE, LabelledAreas
from lobule.annotations.scanline import PolygonPainter
from lobule.frame import Window
from lobule.tasks.boxes.matching import SIDES, Boxes
from lobule.tasks.segmentation.targets import AreaTargets

CLASS, OBJECT_CLASS, LOW_BYTE, HIGH_BYTE = range(4)
# In pixels. What a patch's edge cuts thinner than this can't be told from anything else.
THINNEST = 4


class BoxTargets(AreaTargets):
    """Objects are painted as their convex hulls, which have the same boxes and are always in one piece."""

    def __init__(self, areas: LabelledAreas) -> None:
        super().__init__(areas)
        hulls = shapely.convex_hull(areas.objects["geometry"].to_numpy())
        largest_first = np.argsort(-shapely.area(hulls), kind="stable")
        self._hulls = PolygonPainter(hulls[largest_first])
        self._class_of = np.append(0, areas.objects["class_index"].to_numpy()[largest_first])

    def planes(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        window = grid.part(column, row, width, height)
        numbers = self._hulls.paint(window)
        planes = self.areas.render(window)[0], self._class_of[numbers], numbers % 256, numbers // 256 % 256
        return np.dstack([plane.astype(np.uint8) for plane in planes])


def boxes_in(planes: np.ndarray) -> tuple[Boxes, np.ndarray]:
    """A patch's objects, as far as they are visible, and the mask of pixels about which nothing is known."""
    unreviewed, classes = planes[..., CLASS] == IGNORE, planes[..., OBJECT_CLASS]
    keys = planes[..., OBJECT_CLASS:] @ np.array([1, 1 << 8, 1 << 16])
    # An object mirrored at the image's edge is there twice, with one number.
    pieces = label(keys * (classes != IGNORE), connectivity=2)
    corners, found = [], []
    for number, place in enumerate(ndimage.find_objects(pieces), 1):
        inside, (rows, columns) = pieces[place] == number, place
        if min(inside.shape) < THINNEST or unreviewed[place][inside].mean() > 0.5:
            unreviewed[place] |= inside
        else:
            corners.append((columns.start, rows.start, columns.stop, rows.stop))
            found.append(classes[place][inside][0])
    return Boxes.unscored(np.array(corners, float).reshape(-1, SIDES), np.array(found, int)), unreviewed
