"""From a map of scores to outlines."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import ObjectStitcher, shape_table
from lobule.annotations.stitching import SeamPieces, top_down
from lobule.frame import Window
from lobule.tasks.arrays import Array, doubled, library, to_bytes, to_numpy
from lobule.tasks.decoding import DECIMALS, Block, BlockDecoder
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.watershed import flood

# Objects and cores smaller than this share of their class's typical area are specks.
SPECK_SHARE = 0.03
LARGEST_SPECK = 64


class ObjectDecoder(BlockDecoder):
    """Turns scores into outlines. Each core seeds one object, which grows to fill its class's pixels."""

    def __init__(self, plan: Plan, threshold: float, grid: Window) -> None:
        self.names, self.threshold = plan.class_map.names, threshold
        # Scores vary smoothly, so outlines traced on a finer grid than the model's are closer to the truth.
        self.finer = finer = 2 if grid.downsample >= 1.5 else 1
        self.grid = Window(grid.x, grid.y, grid.width * finer, grid.height * finer, grid.downsample / finer)
        typical = np.array([math.pi / 4 * plan.diameters.get(name, 0) ** 2 for name in self.names])
        self.specks = np.minimum(SPECK_SHARE * typical, LARGEST_SPECK) * finer**2
        self.stitcher = ObjectStitcher(self.grid, DECIMALS)

    def reduce(self, scores: Array) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's class, and the core's score at the pixels that have one."""
        *each_class, core = map(doubled, scores) if self.finer > 1 else scores
        classes = pixel_classes(each_class, self.threshold)
        return to_numpy(classes), to_numpy(core[classes > 0])

    def decode(
        self, block: Block, reduced: tuple[np.ndarray, np.ndarray]
    ) -> tuple[pd.DataFrame | None, SeamPieces | None]:
        classes, core = reduced
        if not len(core):
            return None, None
        objects = separate(np.pad(classes, 1), core, self.specks)[1:, 1:]
        top, bottom, left, right = (self.finer * edge for s in block.inner for edge in (s.start, s.stop))
        whole, pieces = self.stitcher.split(
            block.column * self.finer,
            block.row * self.finer,
            objects[top : bottom + 1, left : right + 1],
            classes[top:bottom, left:right],
        )
        return self._shapes(*whole), pieces

    def join(self, rest: SeamPieces | None) -> None:
        if rest:
            self.stitcher.join(rest)

    def joined(self, last: bool) -> pd.DataFrame | None:
        return self._shapes(*self.stitcher.joined(last))

    def _shapes(self, geometries: np.ndarray, classes: np.ndarray) -> pd.DataFrame | None:
        kept = shapely.area(geometries) > self.specks[classes - 1] * self.grid.downsample**2
        if not kept.any():
            return None
        geometries, classes = top_down(geometries[kept], classes[kept])
        return shape_table(geometries, pd.array(self.names, "str").take(classes - 1), origin="predicted")


def pixel_classes(each_class: Sequence[Array], threshold: float) -> Array:
    """Each pixel's likeliest class where the classes' scores add up to more than `threshold`, and 0 elsewhere."""
    best, *others = each_class
    classes = found = to_bytes(sum(others, best) > threshold)
    maximum = library(best).maximum
    for index, scores in enumerate(others, 2):
        classes, best = maximum(classes, found * (scores > best) * index), maximum(best, scores)
    return classes


def separate(classes: np.ndarray, core: np.ndarray, specks: np.ndarray) -> np.ndarray:
    """Number the objects in an image of classes. A connected piece is divided only if it holds several cores.

    Args:
        classes: With a border of background.
        core: The score of being in a core, for each pixel that has a class, row by row.
        specks: For each class, the size up to which a core seeds nothing.
    """
    places = np.flatnonzero(classes > 0)
    if len(specks) == 1:
        return _objects_of(classes, places, core, specks[0])
    objects, count, found = np.zeros(classes.shape, np.int32), 0, classes.ravel()[places]
    for index, speck in enumerate(specks, 1):
        if (own := found == index).any():
            mask = (classes == index).view(np.uint8)
            numbers = _objects_of(mask, places[own], core[own], speck).take(places[own]) + count
            objects.ravel()[places[own]], count = numbers, numbers.max()
    return objects


def _objects_of(mask: np.ndarray, places: np.ndarray, core: np.ndarray, speck: float) -> np.ndarray:
    """An image of the objects in one class's mask, whose pixels are `places` in the flattened image."""
    (in_core,), cores = (core > 0.5).nonzero(), np.zeros_like(mask)
    cores.ravel()[core_places := places[in_core]] = 1
    count, labelled = cv2.connectedComponents(mask, connectivity=4)
    objects = np.asarray(labelled, np.int32)
    numbers: np.ndarray = cv2.connectedComponents(cores, connectivity=4)[1].take(core_places)
    large = np.bincount(numbers) > speck
    piece_of_core = np.zeros(len(large), np.intp)
    piece_of_core[numbers] = objects.take(core_places)
    is_crowded = np.bincount(piece_of_core[large], minlength=count) > 1
    if is_crowded.any():
        (crowded,), seeds = is_crowded.take(objects.take(places)).nonzero(), np.zeros(len(places), np.int32)
        seeds[in_core] = numbers * large[numbers]
        places = places[crowded]
        objects.ravel()[places] = count + flood(places, seeds[crowded], core[crowded], mask.shape)
    return objects
