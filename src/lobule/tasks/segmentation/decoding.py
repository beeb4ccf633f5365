"""From a map of scores to outlines."""

import math

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy import ndimage
from skimage.segmentation import watershed

from lobule.annotations import ObjectStitcher, shape_table
from lobule.frame import Window
from lobule.tasks.plan import Plan

# Objects and cores smaller than this share of their class's typical area are specks.
SPECK_SHARE = 0.03
LARGEST_SPECK = 64
CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class ObjectDecoder:
    """Turns scores into outlines. Each core seeds one object, which grows to fill its class's pixels."""

    def __init__(self, plan: Plan, threshold: float, grid: Window) -> None:
        self.names, self.threshold = plan.class_map.names, threshold
        # Scores vary smoothly, so outlines traced on a finer grid than the model's are closer to the truth.
        self.finer = finer = 2 if grid.downsample >= 1.5 else 1
        self.grid = Window(grid.x, grid.y, grid.width * finer, grid.height * finer, grid.downsample / finer)
        typical = np.array([math.pi / 4 * plan.diameters.get(name, 0) ** 2 for name in self.names])
        self.specks = np.minimum(SPECK_SHARE * typical, LARGEST_SPECK) * finer**2
        self.stitcher = ObjectStitcher(self.grid)

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        finer = self.finer
        *each_class, core = (
            cv2.resize(channel, None, fx=finer, fy=finer) if finer > 1 else channel
            for channel in np.moveaxis(scores, 2, 0)
        )
        classes = pixel_classes(each_class, self.threshold)
        if not classes.any():
            return
        objects = np.zeros(classes.shape, np.int32)
        for index, speck in enumerate(self.specks, 1):
            found = separate(classes == index, core, speck)
            objects = np.where(found > 0, found + objects.max(), objects) if index > 1 else found
        top, bottom, left, right = (finer * edge for span in inner for edge in (span.start, span.stop))
        continued = np.pad(objects, ((0, 1), (0, 1)))[top : bottom + 1, left : right + 1]
        self.stitcher.add(column * finer, row * finer, continued, classes[top:bottom, left:right])

    def take(self, last: bool) -> pd.DataFrame:
        geometries, indices = self.stitcher.take(last)
        indices = indices.astype(int) - 1
        kept = shapely.area(geometries) > self.specks[indices] * self.grid.downsample**2
        return shape_table(
            geometries[kept], [self.names[index] for index in indices[kept]], origin="predicted"
        )


def pixel_classes(each_class: list[np.ndarray], threshold: float) -> np.ndarray:
    """Each pixel's likeliest class where the classes' scores add up to more than `threshold`, and 0 elsewhere."""
    classes = (sum(each_class[1:], each_class[0]) > threshold).view(np.uint8)
    return classes * (np.argmax(each_class, axis=0).astype(np.uint8) + 1) if len(each_class) > 1 else classes


def separate(mask: np.ndarray, core: np.ndarray, speck: float) -> np.ndarray:
    """Number the objects in a mask. A connected piece is divided only if it holds several cores."""
    count, pieces = _pieces(mask)
    _, seeds = _pieces(mask & (core > 0.5))
    # Runs of equal pixels are far fewer to count than pixels.
    flat = seeds.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    large = np.bincount(flat[starts], np.diff(starts, append=len(flat))) > speck
    large[0] = False
    piece_of_seed = np.zeros(len(large), int)
    piece_of_seed[flat[starts]] = pieces.ravel()[starts]
    crowded = np.flatnonzero(np.bincount(piece_of_seed[large]) > 1)
    boxes = ndimage.find_objects(pieces) if len(crowded) else []
    for piece in crowded:
        box = boxes[piece - 1]
        own = pieces[box] == piece
        markers = seeds[box] * (own & large[seeds[box]])
        # Flooding is slow, and needs only the rims of the seeds.
        inner = cv2.erode((markers > 0).view(np.uint8), CROSS).view(bool)
        flooded = watershed(-core[box], markers, mask=own & ~inner)
        np.copyto(pieces[box], count + np.where(inner, markers, flooded), where=own)
    return pieces


def _pieces(mask: np.ndarray) -> tuple[int, np.ndarray]:
    return cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
