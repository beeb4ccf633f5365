"""Comparing a slide's predicted shapes with its reviewed truth, block by block."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
from scipy import sparse

from lobule.annotations import IGNORE, AreaRaster, ClassMap, LabelledAreas
from lobule.cohort.cases import Case
from lobule.cohort.probabilities import LEVELS, ProbabilityMap
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.confusion import confusion_metrics
from lobule.evaluation.objects import object_counts, object_metrics
from lobule.evaluation.ranking import auc
from lobule.evaluation.ratios import per_class
from lobule.evaluation.tallies import Metrics
from lobule.frame import Window

BLOCK = 1024
FULL_RESOLUTION_PIXELS = 16e6
OBJECT_PIXELS, COARSEST_DOWNSAMPLE = 64, 16


def scoring_grid(case: Case, truth: LabelledAreas) -> Window:
    """Full resolution, unless that is over 16 megapixels and small objects stay 64 px wide on a coarser grid.

    It depends on the truth alone, so that every model is scored on the same pixels.
    """
    affordable = math.sqrt(truth.reviewed.area / FULL_RESOLUTION_PIXELS) * 2
    areas = shapely.area(truth.objects["geometry"].to_numpy())
    fine_enough = 2 * math.sqrt(np.quantile(areas, 0.1) / math.pi) / OBJECT_PIXELS if len(areas) else math.inf
    return case.extent.window(
        2 ** math.floor(math.log2(max(1, min(affordable, fine_enough, COARSEST_DOWNSAMPLE))))
    )


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, pixel_area: float) -> Counts:
    truth, predicted = case.areas(class_map), AreaRaster(prediction.annotations.shapes, class_map)
    probabilities = ProbabilityMap.of(prediction, class_map.names)
    grid, size = scoring_grid(case, truth), len(class_map.names) + 1
    confusion, histograms = np.zeros((size, size)), np.zeros((size - 1, 2, LEVELS))
    overlaps = [np.zeros((3, 0), int)]
    for *_, block in grid.blocks(BLOCK):
        if not truth.touches(block):
            continue
        (true_classes, true_objects), (classes, objects) = truth.render(block), predicted.render(block)
        reviewed = true_classes != IGNORE
        true_classes, classes = true_classes[reviewed].astype(np.intp), classes[reviewed]
        classes[classes == IGNORE] = 0
        confusion += np.bincount(true_classes * size + classes, minlength=size**2).reshape(size, size)
        overlaps.append(_overlaps(true_objects[reviewed], objects[reviewed]))
        for index, levels in enumerate(probabilities.sample(block) if probabilities else ()):
            bins = (true_classes == index + 1) * LEVELS + levels[reviewed]
            histograms[index] += np.bincount(bins, minlength=2 * LEVELS).reshape(2, LEVELS)

    # Only what was outlined was looked at, and all of it is the one class.
    one_sided = (
        size == 2 and not confusion[0].any() and case.reading.unmarked == "unknown" and case.slide.whole_slide
    )
    area = pixel_area * grid.downsample**2
    true, found, pixels = np.hstack(overlaps)
    shared = sparse.csr_array(
        (pixels, (true, found)), shape=(len(truth.objects) + 1, len(predicted.objects) + 1)
    )
    counts = _object_counts(shared, truth, predicted, size, grid.downsample) * [1, 1, 1, 1, area, area]
    return {
        "pixels": confusion * area * (not one_sided),
        "one_sided_pixels": confusion * area * one_sided,
        "objects": counts * (not one_sided),
        "scores": histograms * area,
    }


def _overlaps(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Rows of true object, predicted object and pixels in common. Counting runs spares sorting every pixel."""
    starts = np.flatnonzero(np.diff(true, prepend=-1) | np.diff(predicted, prepend=-1))
    pairs = sparse.coo_array(
        (np.diff(starts, append=len(true)), (true[starts], predicted[starts])), (2**31 - 1,) * 2
    )
    pairs.sum_duplicates()
    return np.stack([pairs.row, pairs.col, pairs.data])


def _object_counts(
    shared: sparse.csr_array, truth: LabelledAreas, predicted: AreaRaster, size: int, downsample: float
) -> np.ndarray:
    """Ignoring class, then within each class. Row and column 0 of `shared` are "no object"."""
    true_areas, predicted_areas = shared.sum(axis=1)[1:], shared.sum(axis=0)[1:]
    # A prediction that lies mostly where nobody looked can't be called false.
    excused = 2 * predicted_areas * downsample**2 < shapely.area(predicted.objects["geometry"].to_numpy())
    counts = []
    for index in range(size):
        true, found = (
            np.flatnonzero((side.objects["class_index"].to_numpy() == index) | (index == 0))
            for side in (truth, predicted)
        )
        counts.append(
            object_counts(
                shared[true + 1][:, found + 1], true_areas[true], predicted_areas[found], excused[found]
            )
        )
    return np.stack(counts)


def segmentation_scorer(classes: Sequence[str]) -> Scorer:
    def pooled(counts: Counts) -> Metrics:
        pixels = counts["pixels"]
        # With one class and nothing else reviewed, no object can be seen to be false either.
        has_negatives = np.where((pixels[..., 0, :].sum(axis=-1) > 0) | (len(classes) > 1), 1.0, np.nan)
        objects = object_metrics(counts["objects"] * has_negatives[..., None, None], classes)
        return confusion_metrics(pixels, counts["one_sided_pixels"], classes) | objects

    return Scorer(pooled, lambda counts: per_class("auc", auc(counts["scores"]), classes))
