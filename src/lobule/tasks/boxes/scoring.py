"""How predicted boxes compare with the true ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import (
    IGNORE,
    ClassMap,
    classified,
)
from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.metrics import (
    MATCH_IOU,
    class_weights,
    mean_of_defined,
    per_class,
    ratio,
    with_classes,
)
from lobule.evaluation.objects import FROC_THRESHOLDS, densities, size_counts, size_metrics
from lobule.evaluation.tallies import Metrics
from lobule.frame import Box
from lobule.palette import FALSE_OR_WRONG_CLASS, FOUND, MISSED
from lobule.tasks.base import Judged
from lobule.tasks.boxes.labels import Boxes, match_boxes
from lobule.tasks.candidates import with_candidates
from lobule.tasks.segmentation.scoring import SIDE, UNREVIEWED

# From 1 down to 0, in thousandths.
SCORE_BINS = 1001

LEGEND = "Green: found. Yellow: false or the wrong class. Magenta: missed. Grey: not reviewed."


class Verdicts(NamedTuple):
    """The outcome of matching: `right` and `false` mask the predictions, `wanted` and `found` the true boxes."""

    right: np.ndarray
    false: np.ndarray
    wanted: np.ndarray
    found: np.ndarray


@dataclass(frozen=True)
class Comparison:
    """One image's boxes. Those that are `complete` lie mostly where every class was searched for."""

    true: Boxes
    counted: np.ndarray
    """The true boxes that lie mostly in reviewed tissue. Finding another is neither right nor wrong."""
    true_complete: np.ndarray
    predicted: Boxes
    predicted_complete: np.ndarray
    reported: np.ndarray
    """The predictions that passed the threshold. The others serve only average precision."""

    def verdicts(self, index: int = 0) -> Verdicts:
        """Match the boxes within one class, or ignoring class if `index` is 0."""
        true, predicted = (
            np.flatnonzero((boxes.classes == index) | (index == 0)) for boxes in (self.true, self.predicted)
        )
        partners = match_boxes(self.predicted[predicted], self.true[true], MATCH_IOU)
        ours, theirs, spare = predicted[partners >= 0], true[partners[partners >= 0]], predicted[partners < 0]
        right, false = np.zeros((2, len(self.predicted)), bool)
        wanted, found = np.zeros((2, len(self.true)), bool)
        right[ours], false[spare] = self.true_complete[theirs], self.predicted_complete[spare]
        wanted[true], found[theirs] = self.counted[true], self.counted[theirs] & self.reported[ours]
        return Verdicts(right, false, wanted, found)


def box_counts(comparison: Comparison, classes: int) -> Counts:
    """One image's tallies: a row ignoring class, then one per class, each matched on its own.

    `boxes`: matches, false boxes and true boxes where review was complete; matches and true boxes anywhere, which
    serve recall alone; and predictions with no score. `ranked`: histograms of false and right boxes' scores.
    """
    scores, reported = comparison.predicted.scores, comparison.reported
    scored, bins = np.isfinite(scores), np.rint((1 - np.nan_to_num(scores)) * (SCORE_BINS - 1)).astype(int)
    boxes, ranked = [], []
    for index in range(classes + 1):
        right, false, wanted, found = comparison.verdicts(index)
        complete = wanted & comparison.true_complete
        boxes.append([*map(np.sum, (right & reported, false & reported, complete, found, wanted, ~scored))])
        ranked.append([np.bincount(bins[kind & scored], minlength=SCORE_BINS) for kind in (false, right)])
    return {"boxes": np.array(boxes, float), "ranked": np.array(ranked, float)}


def counts_in_microns(comparison: Comparison, mpp: float, reviewed: float) -> Counts:
    """The tallies that need a pixel size, ignoring class. `reviewed` is the completely reviewed area in pixels."""
    right, false, wanted, found = comparison.verdicts()
    reported, wanted = comparison.reported, wanted & comparison.true_complete
    drawn, called = (
        mpp * np.sqrt(each.sizes.prod(axis=1)) for each in (comparison.true, comparison.predicted)
    )
    passed = np.nan_to_num(comparison.predicted.scores, nan=1) >= FROC_THRESHOLDS[:, None]
    matches, area = (passed & right).sum(axis=1), np.full(len(passed), reviewed * (mpp / 1000) ** 2)
    return {
        "sizes": size_counts(
            drawn[wanted & found], drawn[wanted & ~found], called[right & reported], called[false & reported]
        ),
        "froc": np.column_stack([matches, (passed & false).sum(axis=1), wanted.sum() - matches, area]),
    }


def boxes_scorer(classes: Sequence[str]) -> Scorer:
    """F1, precision, recall and average precision, from `box_counts`."""

    def pooled(counts: Counts) -> Metrics:
        right, false, complete, found, wanted, _ = np.moveaxis(counts["boxes"], -1, 0)
        values = {
            "f1": ratio(2 * right, right + false + complete),
            "precision": ratio(right, right + false),
            "recall": ratio(found, wanted),
        }
        metrics = {"f1_macro": mean_of_defined(values["f1"][..., 1:])} | with_classes(values, classes)
        return metrics | (size_metrics(counts["sizes"]) if "sizes" in counts else {})

    def within_folds(counts: Counts) -> Metrics:
        """The mean, over true boxes, of the precision at the score that finds each. A miss adds nothing."""
        _, _, complete, _, _, unscored = np.moveaxis(counts["boxes"], -1, 0)
        false, right = np.moveaxis(counts["ranked"].cumsum(axis=-1), -2, 0)
        gains = np.nansum(counts["ranked"][..., 1, :] * ratio(right, right + false), axis=-1)
        return per_class("ap", ratio(gains, complete * (unscored == 0))[..., 1:], classes)

    def true_boxes(counts: Counts) -> Metrics:
        return class_weights("ap", counts["boxes"][..., 1:, 2], classes)

    def measures(counts: Counts) -> Metrics:
        right, false, complete = np.moveaxis(counts["boxes"][..., :3], -1, 0)
        return densities(complete, right + false, counts, classes)

    means = ("f1", "precision", "recall", "f1_macro")
    return Scorer(pooled, within_folds, true_boxes, patient_means=means, measures=measures)


def compare_slide(case: Case, prediction: Case, class_map: ClassMap) -> Comparison:
    """A slide's true and predicted boxes, and which of them lie where someone looked."""
    truth = case.areas(class_map)
    searched, complete = shapely.union_all(truth.review.searched), truth.review.complete & truth.reviewed
    true, outlines = _boxes(truth.objects.assign(score=np.nan), searched)
    annotations = prediction.annotations
    if annotations.labels("points") and not annotations.labels("areas"):
        raise UserError(
            f"{annotations.title} holds points and no boxes or outlines. Score it with task=points."
        )
    reported = classified(annotations.shapes, class_map, "areas", annotations.title)
    predicted, shapes = _boxes(with_candidates(reported, prediction, class_map, "areas"), searched)
    return Comparison(
        true,
        _mostly_in(outlines, truth.reviewed),
        _mostly_in(outlines, complete),
        predicted,
        _mostly_in(shapes, complete),
        shapes["reported"].to_numpy(bool),
    )


def _boxes(shapes: pd.DataFrame, searched: shapely.Geometry) -> tuple[Boxes, pd.DataFrame]:
    """The boxes of what reaches into `searched`, cut at its edge, since an annotator may have stopped there."""
    parts = _parts_in(shapes, searched)
    inside = shapely.area(parts) > 0
    shapes = shapes[inside]
    classes, scores = shapes["class_index"].to_numpy(int), shapes["score"].to_numpy(float)
    return Boxes(shapely.bounds(parts[inside]), classes, scores), shapes


def _mostly_in(shapes: pd.DataFrame, area: shapely.Geometry) -> np.ndarray:
    return 2 * shapely.area(_parts_in(shapes, area)) >= shapely.area(shapes["geometry"].to_numpy())


def _parts_in(shapes: pd.DataFrame, area: shapely.Geometry) -> np.ndarray:
    parts = shapes["geometry"].to_numpy().copy()
    shapely.prepare(area)
    parts[~shapely.intersects(area, parts)] = shapely.Polygon()
    # An area may have as many pieces as there are shapes, and each shape needs only those near it.
    pieces = shapely.STRtree(shapely.get_parts(area))
    for row in np.flatnonzero(~shapely.covers(area, parts) & ~shapely.is_empty(parts)):
        near = pieces.geometries[pieces.query(parts[row])]
        parts[row] = shapely.union_all(shapely.intersection(parts[row], near))
    return parts


def judge_boxes(case: Case, prediction: Case, class_map: ClassMap) -> Judged:
    """The boxes that were found, false and missed, each class matched on its own."""
    compared = compare_slide(case, prediction, class_map)
    each = [compared.verdicts(index) for index in range(1, len(class_map.names) + 1)]
    right, false, wanted, found = (np.any(masks, axis=0) for masks in zip(*each, strict=True))
    true, predicted = (shapely.box(*boxes.corners.T) for boxes in (compared.true, compared.predicted))
    return {
        FOUND: np.append(true[found & ~compared.true_complete], predicted[right & compared.reported]),
        FALSE_OR_WRONG_CLASS: predicted[false & compared.reported],
        MISSED: true[wanted & ~found],
    }


def draw_boxes(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    """A picture of the boxes that were found, false and missed."""
    truth = case.areas(class_map)
    region = case.extent if truth.reviewed.is_empty else Box.around(truth.reviewed.bounds)
    picture, window = case.slide.thumbnail(SIDE, region)
    unreviewed = truth.render(window)[0] == IGNORE
    picture[unreviewed] = picture[unreviewed] * 0.55 + np.array(UNREVIEWED) * 0.45
    for verdict, boxes in judge_boxes(case, prediction, class_map).items():
        corners = (shapely.bounds(boxes) - [window.x, window.y] * 2) / window.downsample
        for left, top, right, bottom in corners.round().astype(int).tolist():
            cv2.rectangle(picture, (left, top), (right, bottom), verdict.colour, 2)
    return picture
