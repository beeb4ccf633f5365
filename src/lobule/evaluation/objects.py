"""Metrics of objects: which were found, by size, which were split or merged, and the FROC curve."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from lobule.evaluation.metrics import MATCH_IOU, mean_of_defined, ratio, with_classes
from lobule.evaluation.tallies import Counts, Metrics

# Diameters that part the groups of size, in microns, or in pixels for images that have no pixel size.
SIZE_EDGES = (3, 5, 7, 10, 20, 50, 100, 200, 500)
SIZE_GROUPS = (
    f"under_{SIZE_EDGES[0]}",
    *(f"{low}_to_{high}" for low, high in pairwise(SIZE_EDGES)),
    f"over_{SIZE_EDGES[-1]}",
)
FROC_THRESHOLDS = np.arange(20) / 20


class Overlaps:
    """How one image's true and predicted objects overlap.

    Args:
        shared: `shared[t, p]` is the area common to true object t and prediction p.
        excused: The predictions that are not false positives when they match nothing.
    """

    def __init__(
        self, shared: sparse.sparray, true_areas: np.ndarray, predicted_areas: np.ndarray, excused: np.ndarray
    ) -> None:
        pairs = sparse.coo_array(shared)
        self.true, self.predicted, self.common = pairs.row, pairs.col, pairs.data
        self.true_areas, self.predicted_areas = true_areas, predicted_areas
        self.union = true_areas[self.true] + predicted_areas[self.predicted] - self.common
        self.iou = self.common / self.union
        self.matched = self.iou > MATCH_IOU
        self.found = np.bincount(self.true[self.matched], minlength=len(true_areas)) > 0
        self.right = np.bincount(self.predicted[self.matched], minlength=len(predicted_areas)) > 0
        self.missed = (true_areas > 0) & ~self.found
        self.false = (predicted_areas > 0) & ~excused & ~self.right

    def counts(self) -> np.ndarray:
        """Matches, false positives, misses, summed IoU, and AJI's intersection and union."""
        by_iou = np.lexsort((self.predicted, -self.iou, self.true))
        best = by_iou[np.unique(self.true[by_iou], return_index=True)[1]]
        left_over = np.delete(self.true_areas, self.true[best]).sum()
        left_over += np.delete(self.predicted_areas, self.predicted[best]).sum()
        parts = self.found, self.false, self.missed, self.iou[self.matched], self.common[best]
        return np.array([*map(np.sum, parts), self.union[best].sum() + left_over], float)

    def splits_and_merges(self) -> np.ndarray:
        """How many true objects were split, how many were merged with another, and how many there are.

        An object is split if it holds most of each of several predictions, and merged if one prediction holds most
        of it and most of another.
        """
        pieces = np.bincount(self.true[2 * self.common > self.predicted_areas[self.predicted]])
        held = np.bincount(self.predicted[2 * self.common > self.true_areas[self.true]])
        return np.array([(pieces > 1).sum(), held[held > 1].sum(), np.count_nonzero(self.true_areas)], float)


def object_metrics(counts: np.ndarray, classes: Sequence[str]) -> Metrics:
    """`counts` is (..., 1 + classes, 6): `Overlaps.counts` ignoring class, then within each class."""
    matches, false, misses, iou_sum, intersection, union = np.moveaxis(counts, -1, 0)
    weight = matches + (false + misses) / 2
    values = {"f1": ratio(matches, weight), "pq": ratio(iou_sum, weight), "aji": ratio(intersection, union)}
    return {"f1_macro": mean_of_defined(values["f1"][..., 1:])} | with_classes(values, classes)


def split_metrics(counts: np.ndarray, classes: Sequence[str]) -> Metrics:
    """The shares of true objects that were split and merged, from `Overlaps.splits_and_merges` likewise."""
    split, merged, true = np.moveaxis(counts, -1, 0)
    return with_classes({"split_rate": ratio(split, true), "merge_rate": ratio(merged, true)}, classes)


def size_counts(found: np.ndarray, missed: np.ndarray, right: np.ndarray, false: np.ndarray) -> np.ndarray:
    """How many objects of each kind are in each group of size, given their diameters."""
    groups = (np.searchsorted(SIZE_EDGES, diameters, "right") for diameters in (found, missed, right, false))
    return np.array([np.bincount(group, minlength=len(SIZE_GROUPS)) for group in groups], float)


def size_metrics(counts: np.ndarray) -> Metrics:
    """Recall by the size of the true object, and precision by that of the prediction. Class is ignored."""
    found, missed, right, false = np.moveaxis(counts, -2, 0)
    values = {"recall": ratio(found, found + missed), "precision": ratio(right, right + false)}
    return {
        f"{name}_size_{group}": value[..., index]
        for name, value in values.items()
        for index, group in enumerate(SIZE_GROUPS)
    }


def froc_curve(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """False detections per square millimetre, and sensitivity, at each threshold from the lowest.

    The count `froc` has matches, false detections, misses and the reviewed area for each of `FROC_THRESHOLDS`.
    """
    matches, false, misses, area = np.moveaxis(counts["froc"], -1, 0)
    return ratio(false, area), ratio(matches, matches + misses)


def densities(true: np.ndarray, predicted: np.ndarray, counts: Counts, classes: Sequence[str]) -> Metrics:
    """A detector's `Scorer.measures`: these numbers (..., 1 + classes) per square millimetre that was reviewed."""
    if "froc" not in counts:
        return {}
    return with_classes({"count": ratio(np.stack([true, predicted]), counts["froc"][..., :1, -1])}, classes)
