"""Object-level counts and metrics: F1, panoptic quality and the aggregated Jaccard index."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from lobule.evaluation.ratios import mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics

# Above one half, an object can match only one other.
MATCH_IOU = 0.5


def object_counts(
    shared: sparse.sparray, true_areas: np.ndarray, predicted_areas: np.ndarray, excused: np.ndarray
) -> np.ndarray:
    """Matches, false positives, misses, summed IoU, and AJI's intersection and union, for one image.

    `shared[t, p]` is the area common to true object t and prediction p. An `excused` prediction is not a
    false positive when it matches nothing.
    """
    pairs = sparse.coo_array(shared)
    true, predicted, common = pairs.row, pairs.col, pairs.data
    union = true_areas[true] + predicted_areas[predicted] - common
    iou = common / union
    matched = iou > MATCH_IOU
    unmatched = (predicted_areas > 0) & ~excused
    unmatched[predicted[matched]] = False

    by_iou = np.lexsort((predicted, -iou, true))
    best = by_iou[np.unique(true[by_iou], return_index=True)[1]]
    left_over = np.delete(true_areas, true[best]).sum() + np.delete(predicted_areas, predicted[best]).sum()
    misses = np.count_nonzero(true_areas) - matched.sum()
    aggregated = common[best].sum(), union[best].sum() + left_over
    return np.array([matched.sum(), unmatched.sum(), misses, iou[matched].sum(), *aggregated], dtype=float)


def object_metrics(counts: np.ndarray, classes: Sequence[str]) -> Metrics:
    """`counts` is (..., 1 + classes, 6): `object_counts` ignoring class, then within each class."""
    matches, false, misses, iou_sum, intersection, union = np.moveaxis(counts, -1, 0)
    weight = matches + (false + misses) / 2
    values = {"f1": ratio(matches, weight), "pq": ratio(iou_sum, weight), "aji": ratio(intersection, union)}
    metrics = {"f1_macro": mean_of_defined(values["f1"][..., 1:])}
    for name, value in values.items():
        metrics |= per_class(name, value[..., 1:], classes, overall=value[..., 0])
    return metrics
