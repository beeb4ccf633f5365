"""How predicted outlines compare with a slide's reviewed truth."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
from scipy import sparse
from skimage.segmentation import find_boundaries

from lobule.annotations import IGNORE, AreaRaster, ClassMap, LabelledAreas
from lobule.cohort.cases import LEVELS, Case, ProbabilityMap
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.metrics import (
    confusion_metrics,
    object_counts,
    object_metrics,
    scorer_with_auc,
)
from lobule.evaluation.tallies import Metrics
from lobule.frame import Box, Window
from lobule.palette import FALSE, RIGHT, WRONG

BLOCK = 1024
FULL_RESOLUTION_PIXELS = 16e6
OBJECT_PIXELS, COARSEST_DOWNSAMPLE = 64, 16

SIDE = 768
# Grey. The overlay's other colours are those of Narayanan et al., figure 3.
UNREVIEWED = (120, 120, 120)
LEGEND = (
    "Green: found. Yellow: false or the wrong class. Magenta: missed. Grey: not reviewed. "
    "Black: predicted outlines."
)


def scoring_grid(case: Case, truth: LabelledAreas) -> Window:
    """The pixels on which a slide is scored. They depend on the truth alone, so are the same for every model.

    It is full resolution, unless that is over 16 megapixels and small objects stay 64 px wide on a coarser grid.
    """
    affordable = math.sqrt(truth.reviewed.area / FULL_RESOLUTION_PIXELS) * 2
    areas = shapely.area(truth.objects["geometry"].to_numpy())
    fine_enough = 2 * math.sqrt(np.quantile(areas, 0.1) / math.pi) / OBJECT_PIXELS if len(areas) else math.inf
    return case.extent.window(
        2 ** math.floor(math.log2(max(1, min(affordable, fine_enough, COARSEST_DOWNSAMPLE))))
    )


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, pixel_area: float) -> Counts:
    """Compare a slide's predicted shapes with its reviewed truth, block by block, by pixels and by objects.

    `pixel_area` is that of a level-0 pixel, in the unit in which slides are pooled.
    """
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
    """Dice and the other metrics of pixels and objects, from `tally_slide`."""

    def pooled(counts: Counts) -> Metrics:
        pixels = counts["pixels"]
        # With one class and nothing else reviewed, no object can be seen to be false either.
        has_negatives = np.where((pixels[..., 0, :].sum(axis=-1) > 0) | (len(classes) > 1), 1.0, np.nan)
        objects = object_metrics(counts["objects"] * has_negatives[..., None, None], classes)
        return confusion_metrics(pixels, counts["one_sided_pixels"], classes) | objects

    return scorer_with_auc(pooled, classes)


def draw_agreement(case: Case, prediction: Case, class_map: ClassMap, background: bool = True) -> np.ndarray:
    """A picture of where prediction and truth agree. Without `background`, what has no class is not reviewed."""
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
