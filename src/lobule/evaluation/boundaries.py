"""How far predicted boundaries lie from true ones: surface Dice and the 95th percentile Hausdorff distance.

The definitions are MONAI's. Its code needs whole masks in memory and takes seconds to import, so these are
computed block by block, and tested against it.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from lobule.annotations import IGNORE
from lobule.evaluation.metrics import per_class, ratio
from lobule.evaluation.tallies import Counts, Metrics
from lobule.frame import Box

# In microns, or in pixels for images that have no pixel size.
TOLERANCES = (0.5, 1, 2, 3, 5, 10, 20, 50)
# The first suits nuclei, and the second ducts.
REPORTED_TOLERANCES = {"surface_dice": 2, "surface_dice_wide": 10}
PERCENTILE = 95
# A class with more boundary pixels than this is measured in parts, which overlap by the margin. A distance
# that is longer than the margin and crosses between two parts is then overstated.
MOST_PIXELS, MARGIN = 500_000, 32


class BoundaryTally:
    """Measures the distances between one image's true and predicted boundaries, from its blocks.

    Args:
        classes: The number of foreground classes.
        shape: The height and width of the whole image, in the pixels of its blocks.
        pixel_size: The side of such a pixel, in the unit of the results.
        diagonal: Of the reviewed area, in that unit. It stands for the distance to a class that isn't there.
    """

    def __init__(self, classes: int, shape: tuple[int, int], pixel_size: float, diagonal: float) -> None:
        self.shape = shape
        self.each_class = [_Distances(pixel_size, diagonal) for _ in range(classes)]

    def add(self, block: Box, inner: tuple[slice, slice], true: np.ndarray, predicted: np.ndarray) -> None:
        """Take in the class indices of a block and its `MARGIN`. `inner` is the block's part of them."""
        corner, reviewed = (block.y - inner[0].start, block.x - inner[1].start), true != IGNORE
        for side, classes in enumerate((true, predicted)):
            rows, columns = self._boundary(classes, reviewed, corner)
            y, x, labels = rows + corner[0], columns + corner[1], classes[rows, columns]
            own = (x >= block.x) & (x < block.corners[2]) & (y >= block.y) & (y < block.corners[3])
            pixels = np.column_stack([y, x, own]).astype(np.int32)
            for index, distances in enumerate(self.each_class, 1):
                distances.waiting[side].append(pixels[labels == index])
        for distances in self.each_class:
            if sum(len(part) for side in distances.waiting for part in side) > MOST_PIXELS:
                distances.measure()

    def counts(self) -> Counts:
        """For each class, `boundaries` has the length within each tolerance and then the whole length, and
        `hausdorff` has the image's HD95 and a 1, or zeros if neither side has the class.
        """
        for distances in self.each_class:
            distances.measure()
        hd95 = np.array([distances.hd95() for distances in self.each_class])
        return {
            "boundaries": np.array([distances.lengths for distances in self.each_class]),
            "hausdorff": np.column_stack([np.nan_to_num(hd95), np.isfinite(hd95)]),
        }

    def _boundary(
        self, classes: np.ndarray, reviewed: np.ndarray, corner: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The foreground pixels beside another class or, as in MONAI, at the image's border.

        Where review stops, an object need not, so that is no boundary.
        """
        edge = np.zeros(classes.shape, bool)
        for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
            differ = (classes[before] != classes[after]) & reviewed[before] & reviewed[after]
            edge[before] |= differ
            edge[after] |= differ
        for lines, start, size in zip((edge, edge.T), corner, self.shape, strict=True):
            lines[0] |= start == 0
            lines[-1] |= start + len(lines) == size
        return np.divmod(np.flatnonzero(edge & reviewed & (classes > 0)), classes.shape[1])


class _Distances:
    """One class's distances from true boundary pixels to predicted ones, and from predicted to true."""

    def __init__(self, pixel_size: float, diagonal: float) -> None:
        self.pixel_size, self.diagonal = pixel_size, diagonal
        self.lengths = np.zeros(len(TOLERANCES) + 1)
        # For each side: rows of y, x and whether the pixel is the block's own; and distances with their counts.
        self.waiting: list[list[np.ndarray]] = [[np.empty((0, 3), np.int32)] for _ in range(2)]
        self.measured: list[list[np.ndarray]] = [[], []]

    def measure(self) -> None:
        true, predicted = map(np.concatenate, self.waiting)
        self.waiting = [side[:1] for side in self.waiting]
        for measured, starts, ends in zip(self.measured, (true, predicted), (predicted, true), strict=True):
            tree = KDTree(ends[:, :2], leafsize=32, balanced_tree=False, compact_nodes=False)
            pixels, counts = np.unique(tree.query(starts[starts[:, 2] > 0, :2])[0], return_counts=True)
            distances = (pixels * self.pixel_size).round(9)
            self.lengths += counts @ (distances[:, None] <= [*TOLERANCES, math.inf]) * self.pixel_size
            measured.append(np.column_stack([distances.clip(max=self.diagonal), counts]))

    def hd95(self) -> float:
        sides = [np.concatenate(measured) for measured in self.measured]
        return max((_percentile(*side.T) for side in sides if len(side)), default=math.nan)


def _percentile(values: np.ndarray, counts: np.ndarray) -> float:
    """NumPy's default percentile of the values, each repeated by its count."""
    order, rank = np.argsort(values), PERCENTILE / 100 * (counts.sum() - 1)
    places = np.searchsorted(counts[order].cumsum(), [math.floor(rank), math.ceil(rank)], "right")
    return float(np.interp(rank % 1, [0, 1], values[order][places]))


def surface_dice(counts: Counts) -> np.ndarray:
    """(..., class, tolerance): the share of both boundaries that lies within each tolerance of the other."""
    return ratio(counts["boundaries"][..., :-1], counts["boundaries"][..., -1:])


def boundary_metrics(counts: Counts, classes: Sequence[str]) -> Metrics:
    """Surface Dice of all the boundaries together, and the mean of the images' HD95."""
    metrics = per_class("hd95", ratio(*np.moveaxis(counts["hausdorff"], -1, 0)), classes)
    for name, tolerance in REPORTED_TOLERANCES.items():
        metrics |= per_class(name, surface_dice(counts)[..., TOLERANCES.index(tolerance)], classes)
    return metrics
