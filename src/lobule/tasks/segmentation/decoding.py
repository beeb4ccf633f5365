"""From scores to outlines. Each core seeds one object, which grows to fill its class's pixels."""

import math

import cv2
import numpy as np
import pandas as pd
import shapely
from skimage.segmentation import watershed

from lobule.annotations import ObjectStitcher, shape_table
from lobule.frame import Window
from lobule.tasks.plan import Plan

# Objects and cores smaller than this share of their class's typical area are specks.
SPECK_SHARE = 0.03
LARGEST_SPECK = 64


class ObjectDecoder:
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
            cv2.resize(plane, None, fx=finer, fy=finer) for plane in np.moveaxis(scores, 2, 0)
        )
        classes = (np.sum(each_class, axis=0) > self.threshold).astype(np.uint8)
        if len(each_class) > 1:
            classes *= np.argmax(each_class, axis=0).astype(np.uint8) + 1
        objects = np.zeros(classes.shape, np.int32)
        for index, speck in enumerate(self.specks, 1):
            found = separate(classes == index, core, speck)
            objects += np.where(found > 0, found + objects.max(), 0)
        top, bottom, left, right = (finer * edge for span in inner for edge in (span.start, span.stop))
        continued = np.pad(objects, ((0, 1), (0, 1)))[top : bottom + 1, left : right + 1]
        self.stitcher.add(column * finer, row * finer, continued, classes[top:bottom, left:right])

    def finish(self) -> pd.DataFrame:
        geometries, indices = (np.asarray(part) for part in self.stitcher.finish())
        indices = indices.astype(int) - 1
        kept = shapely.area(geometries) > self.specks[indices] * self.grid.downsample**2
        return shape_table(
            geometries[kept], [self.names[index] for index in indices[kept]], origin="predicted"
        )


def separate(mask: np.ndarray, core: np.ndarray, speck: float) -> np.ndarray:
    """Number the objects in a mask. A connected piece is divided only if it holds several cores."""
    count, pieces = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    _, seeds, stats, _ = cv2.connectedComponentsWithStats(
        (mask & (core > 0.5)).view(np.uint8), connectivity=4
    )
    seeds[stats[seeds, cv2.CC_STAT_AREA] <= speck] = 0
    piece_of_seed = np.zeros(len(stats), int)
    piece_of_seed[seeds] = pieces
    crowded = np.bincount(piece_of_seed[1:], minlength=count) > 1
    crowded[0] = False
    if not crowded.any():
        return pieces
    divided = crowded.take(pieces.astype(np.intp))
    return np.where(divided, count + watershed(-core, seeds * divided, mask=divided), pieces)
