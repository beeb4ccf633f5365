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
    objects, count = np.zeros(classes.shape, np.int32), 0
    places = np.flatnonzero(classes > 0)
    found = classes.ravel()[places]
    for index, speck in enumerate(specks, 1):
        if (own := found == index).any():
            numbers = _object_numbers(classes == index, places[own], core[own], speck) + count
            objects.ravel()[places[own]], count = numbers, numbers.max()
    return objects


def _object_numbers(mask: np.ndarray, places: np.ndarray, core: np.ndarray, speck: float) -> np.ndarray:
    """The object at each of a mask's true pixels, which are `places` in the flattened image."""
    cores = np.zeros(mask.shape, bool)
    cores.ravel()[places] = core > 0.5
    pieces, seeds = (
        cv2.connectedComponents(each.view(np.uint8), connectivity=4)[1].ravel()[places]
        for each in (mask, cores)
    )
    large = np.bincount(seeds) > speck
    large[0] = False
    piece_of_seed, count = np.zeros(len(large), np.intp), pieces.max()
    piece_of_seed[seeds] = pieces
    crowded = np.flatnonzero((np.bincount(piece_of_seed[large], minlength=count + 1) > 1)[pieces])
    if len(crowded):
        seeds = seeds[crowded] * large[seeds[crowded]]
        pieces[crowded] = count + flood(places[crowded], seeds, core[crowded], mask.shape)
    return pieces


def flood(places: np.ndarray, seeds: np.ndarray, heights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A watershed from the top down, over some pixels of a flattened image, none of them on its border.

    A pixel's level is the lowest height on its best path from a seed, and it joins its neighbour of highest level.
    That gives scikit-image's result but for exact ties, and sooner, since no other pixel is looked at.

    Args:
        seeds: At each place, a seed's number or 0. Every place must be connected to a seed.
        heights: At each place, 0 or more.
    """
    count, free = len(places), np.flatnonzero(seeds == 0)
    # An extra last pixel, which takes no offer, stands for the seeds and for every place that is not listed.
    slots = np.full(math.prod(shape), count, np.int32)
    slots[places[free]] = free
    sides = [slots.take(places + step).astype(np.intp) for step in (-shape[1], -1, 1, shape[1])]
    sources, has_risen = np.arange(count), seeds > 0
    best_offers = np.where(np.append(has_risen, True), np.float32(np.inf), np.float32(-1))
    # Each pixel whose level has risen offers it to its neighbours.
    while len(front := has_risen.nonzero()[0]):
        levels, has_risen[front] = np.minimum(best_offers[front], heights[front]), False
        for neighbours in sides:
            before = best_offers[takers := neighbours[front]]
            (better,) = (levels > before).nonzero()
            takers = takers[better]
            best_offers[takers], sources[takers] = levels[better], front[better]
            has_risen[takers] |= before[better] < heights[takers]
    while ((further := sources[sources]) != sources).any():
        sources = further
    return seeds[sources]
