"""From scores to outlines, and how those compare with a slide's reviewed truth."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy import ndimage, sparse
from skimage.segmentation import find_boundaries, watershed

from lobule.annotations import IGNORE, AreaRaster, ClassMap, LabelledAreas, ObjectStitcher, shape_table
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
from lobule.tasks.plan import Plan

# Objects and cores smaller than this share of their class's typical area are specks.
SPECK_SHARE = 0.03
LARGEST_SPECK = 64
CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))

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
