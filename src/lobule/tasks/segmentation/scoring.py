"""How predicted outlines compare with a slide's reviewed truth."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from scipy import sparse
from skimage.segmentation import find_boundaries

from lobule.annotations import IGNORE, AreaRaster, ClassMap, LabelledAreas
from lobule.cohort.cases import LEVELS, Case, ProbabilityMap
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.boundaries import MARGIN, BoundaryTally, boundary_metrics
from lobule.evaluation.metrics import confusion_metrics, ratio, scorer_with_auc, with_classes
from lobule.evaluation.objects import Overlaps, object_metrics, size_counts, size_metrics, split_metrics
from lobule.evaluation.tallies import Metrics
from lobule.frame import Box, Window
from lobule.palette import FALSE_OR_WRONG_CLASS, FOUND, MISSED, Verdict
from lobule.tasks.base import Judged

BLOCK = 1024
FULL_RESOLUTION_PIXELS = 16e6
OBJECT_PIXELS, COARSEST_DOWNSAMPLE = 64, 16
PATIENT_MEANS = ("dice", "iou", "ppv", "tpr", "f1", "aji", "pq", "surface_dice", "hd95")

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


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, mpp: float | None) -> Counts:
    """Compare a slide's predicted shapes with its reviewed truth, block by block: by pixels, objects and boundaries.

    Lengths and areas are in microns, or without `mpp` in level-0 pixels.
    """
    truth, predicted = case.areas(class_map), _predicted_areas(prediction, class_map)
    probabilities = ProbabilityMap.of(prediction, class_map.names)
    grid, size, unit = scoring_grid(case, truth), len(class_map.names) + 1, mpp or 1.0
    confusion, histograms = np.zeros((size, size)), np.zeros((size - 1, 2, LEVELS))
    overlaps, bounds = [np.zeros((3, 0), int)], truth.reviewed.bounds
    diagonal = unit * math.dist(bounds[:2], bounds[2:])
    boundaries = BoundaryTally(size - 1, (grid.height, grid.width), unit * grid.downsample, diagonal)
    # Where only the shapes were reviewed, nothing beside their outlines is known.
    has_boundaries = not (case.slide.whole_slide and truth.review.complete.is_empty)
    for column, row, block in grid.blocks(BLOCK):
        if not truth.touches(block):
            continue
        box = Box(column, row, block.width, block.height)
        around, inner = grid.surroundings(box, MARGIN)
        (true_classes, true_objects), (classes, objects) = truth.render(around), predicted.render(around)
        classes[classes == IGNORE] = 0
        if has_boundaries:
            boundaries.add(box, inner, true_classes, classes)
        reviewed = true_classes[inner] != IGNORE
        true_classes, classes = true_classes[inner][reviewed].astype(np.intp), classes[inner][reviewed]
        confusion += np.bincount(true_classes * size + classes, minlength=size**2).reshape(size, size)
        overlaps.append(_overlaps(true_objects[inner][reviewed], objects[inner][reviewed]))
        for index, levels in enumerate(probabilities.sample(block) if probabilities else ()):
            bins = (true_classes == index + 1) * LEVELS + levels[reviewed]
            histograms[index] += np.bincount(bins, minlength=2 * LEVELS).reshape(2, LEVELS)

    # Only what was outlined was looked at, and all of it is the one class.
    one_sided = (
        size == 2 and not confusion[0].any() and case.reading.unmarked == "unknown" and case.slide.whole_slide
    )
    area = (unit * grid.downsample) ** 2
    true, found, pixels = np.hstack(overlaps)
    shared = sparse.csr_array(
        (pixels, (true, found)), shape=(len(truth.objects) + 1, len(predicted.objects) + 1)
    )
    of_objects = _object_counts(shared, truth, predicted, size, grid.downsample, unit)
    dice = float(confusion_metrics(confusion, 0 * confusion, class_map.names)["dice"])
    return {
        "pixels": confusion * area * (not one_sided),
        "one_sided_pixels": confusion * area * one_sided,
        **{name: count * (not one_sided) for name, count in of_objects.items()},
        "scores": histograms * area,
        **boundaries.counts(),
        "slide_dice": np.zeros(3) if math.isnan(dice) else np.array([1, dice, dice**2]),
        "in_pixels": np.array([mpp is None], float),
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
    shared: sparse.csr_array,
    truth: LabelledAreas,
    predicted: AreaRaster,
    size: int,
    downsample: float,
    unit: float,
) -> Counts:
    """Ignoring class, and except for `sizes` also within each. Row and column 0 of `shared` are "no object"."""
    true_areas, predicted_areas = shared.sum(axis=1)[1:], shared.sum(axis=0)[1:]
    whole_areas = [shapely.area(side.objects["geometry"].to_numpy()) for side in (truth, predicted)]
    # A prediction that lies mostly where nobody looked can't be called false.
    excused = 2 * predicted_areas * downsample**2 < whole_areas[1]
    rows = []
    for index in range(size):
        true, found = (
            np.flatnonzero((side.objects["class_index"].to_numpy() == index) | (index == 0))
            for side in (truth, predicted)
        )
        rows.append(
            Overlaps(shared[true + 1][:, found + 1], true_areas[true], predicted_areas[found], excused[found])
        )
    drawn, called = (2 * unit * np.sqrt(areas / math.pi) for areas in whole_areas)
    every, area = rows[0], (unit * downsample) ** 2
    return {
        "objects": np.stack([row.counts() for row in rows]) * [1, 1, 1, 1, area, area],
        "splits": np.stack([row.splits_and_merges() for row in rows]),
        "sizes": size_counts(
            drawn[every.found], drawn[every.missed], called[every.right], called[every.false]
        ),
    }


def segmentation_scorer(classes: Sequence[str]) -> Scorer:
    """Dice and the other metrics of pixels, objects and boundaries, from `tally_slide`."""

    def has_negatives(counts: Counts) -> np.ndarray:
        """1, or NaN if there is one class and nothing else was reviewed, so that no object can be seen to be false."""
        background = counts["pixels"][..., :1, :].sum(axis=-1, keepdims=True)
        return np.where((background > 0) | (len(classes) > 1), 1.0, np.nan)

    def pooled(counts: Counts) -> Metrics:
        defined = has_negatives(counts)
        metrics = confusion_metrics(counts["pixels"], counts["one_sided_pixels"], classes)
        metrics |= object_metrics(counts["objects"] * defined, classes)
        # Tallies of earlier versions end here.
        if "boundaries" not in counts:
            return metrics
        slides, total, squares = np.moveaxis(counts["slide_dice"], -1, 0)
        mean = ratio(total, slides)
        return {
            **metrics,
            "dice_per_slide": mean,
            "dice_per_slide_sd": np.sqrt(ratio(squares - total * mean, slides - 1).clip(min=0)),
            **boundary_metrics(counts, classes),
            **split_metrics(counts["splits"] * defined, classes),
            **size_metrics(counts["sizes"] * defined),
        }

    def measures(counts: Counts) -> Metrics:
        """Relative to the reviewed area, or its differences between patients would pass for agreement."""
        pixels = counts["pixels"] * has_negatives(counts)
        reviewed, areas = pixels.sum(axis=(1, 2))[:, None], np.stack([pixels.sum(axis=2), pixels.sum(axis=1)])
        areas[..., 0] = areas[..., 1:].sum(axis=-1)
        matches, false, misses = np.moveaxis(counts["objects"][..., :3], -1, 0)
        numbers = np.stack([matches + misses, matches + false])
        values = {
            "area": ratio(100 * areas, reviewed),
            "count": ratio(1e6 * numbers, reviewed),
            "size": ratio(areas, numbers),
        }
        return with_classes(values, classes)

    means = (*PATIENT_MEANS, *(f"dice/{name}" for name in classes))
    return replace(scorer_with_auc(pooled, classes), patient_means=means, measures=measures)


def _predicted_areas(prediction: Case, class_map: ClassMap) -> AreaRaster:
    shapes = prediction.annotations.shapes
    return prediction.once(("predicted areas", class_map.to_json()), lambda: AreaRaster(shapes, class_map))


def judge_pixels(
    case: Case, prediction: Case, class_map: ClassMap, window: Window, background: bool = True
) -> Judged:
    """Where prediction and truth agree. Without `background`, what has no class is not reviewed."""
    true, _ = case.areas(class_map).render(window)
    unreviewed = (true == IGNORE) | ((true == 0) & (not background))
    predicted, _ = _predicted_areas(prediction, class_map).render(window)
    return {
        FOUND: (true == predicted) & (true > 0) & ~unreviewed,
        FALSE_OR_WRONG_CLASS: (true != predicted) & (predicted > 0) & ~unreviewed,
        MISSED: (true > 0) & (predicted == 0) & ~unreviewed,
        Verdict("not reviewed", UNREVIEWED): unreviewed,
    }


def draw_agreement(case: Case, prediction: Case, class_map: ClassMap, background: bool = True) -> np.ndarray:
    """A picture of `judge_pixels` over the reviewed part of the slide, with the predicted outlines."""
    truth = case.areas(class_map)
    region = case.extent if truth.reviewed.is_empty else Box.around(truth.reviewed.bounds)
    picture, window = case.slide.thumbnail(SIDE, region)
    for verdict, where in judge_pixels(case, prediction, class_map, window, background).items():
        picture[where] = picture[where] * 0.55 + np.array(verdict.colour) * 0.45
    _, objects = _predicted_areas(prediction, class_map).render(window)
    picture[find_boundaries(objects, mode="inner")] = 0
    return picture
