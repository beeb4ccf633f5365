"""From a detector's maps to boxes, and how those compare with the true ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import (
    IGNORE,
    Annotations,
    ClassMap,
    classified,
    read_annotations,
    shape_table,
    write_shapes,
)
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.metrics import MATCH_IOU, class_weights, mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics
from lobule.frame import Box, Window
from lobule.palette import FALSE, RIGHT, WRONG
from lobule.tasks.boxes.labels import SIDES, Boxes, match_boxes, without_duplicates
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.scoring import SIDE, UNREVIEWED

# Thresholds to choose from. The first is the preset, and wins ties.
CANDIDATES = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.95)
SCORE_DECIMALS = 4
# Two windows may each place an object's centre in the other's block, so both keep a box whose centre is
# within this share of its size of theirs.
LEEWAY = 0.1
DUPLICATE_IOU = 0.5

# From 1 down to 0, in thousandths.
SCORE_BINS = 1001

LEGEND = "Green: found. Yellow: false or the wrong class. Magenta: missed. Grey: not reviewed."


def candidates_file(shapes: Path) -> Path:
    """The file, beside the predicted shapes, of the boxes under the threshold. Only average precision reads it."""
    return shapes.with_suffix(".candidates.parquet")


def detections(scores: np.ndarray) -> Boxes:
    """The boxes written in a map (height, width, classes and sides), in its pixels."""
    rows, columns = np.nonzero(scores[..., :-SIDES].any(axis=2))
    each_class, sides = np.hsplit(scores[rows, columns].astype(float), [-SIDES])
    return Boxes(
        sides + np.column_stack([columns, rows] * 2),
        each_class.argmax(axis=1) + 1,
        each_class.max(axis=1).round(SCORE_DECIMALS),
    )


class BoxDecoder:
    """Turns a detector's maps into rectangles, each found once wherever the seams fall.

    It takes blocks row by row, and holds a box until no later window can reach it.
    """

    def __init__(self, plan: Plan, threshold: float, grid: Window) -> None:
        self.names, self.threshold, self.grid = np.array(plan.class_map.names), threshold, grid
        self.waiting: list[Boxes] = []
        self.weak: list[Boxes] = []
        self.window_top = self.settled_top = 0

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        boxes, (rows, columns) = detections(scores), inner
        centres, leeway = boxes.corners[:, :2] + boxes.sizes / 2, LEEWAY * boxes.sizes
        own = (centres + leeway >= (columns.start, rows.start)) & (
            centres - leeway < (columns.stop, rows.stop)
        )
        self.window_top = row - rows.start
        corners = boxes.corners + [column - columns.start, self.window_top] * 2
        boxes = replace(boxes, corners=corners.clip(0, [self.grid.width, self.grid.height] * 2))
        self.waiting.append(boxes[own.all(axis=1) & (boxes.sizes > 0).all(axis=1)])

    def take(self, last: bool) -> pd.DataFrame:
        done = Boxes.joined()
        if last or self.window_top > self.settled_top:
            self.settled_top = self.window_top
            boxes = without_duplicates(Boxes.joined(*self.waiting), DUPLICATE_IOU)
            settled = last | (boxes.corners[:, 3] <= self.window_top)
            done, self.waiting = boxes[settled], [boxes[~settled]]
            self.weak.append(done[done.scores < self.threshold])
        return self._shapes(done[done.scores >= self.threshold])

    def write_candidates(self, shapes: Path) -> None:
        write_shapes(candidates_file(shapes), self._shapes(Boxes.joined(*self.weak)))

    def _shapes(self, boxes: Boxes) -> pd.DataFrame:
        boxes, grid = boxes[np.lexsort(boxes.corners[:, :2].T)], self.grid
        corners = (boxes.corners * grid.downsample + [grid.x, grid.y] * 2).round(2)
        return shape_table(
            replace(boxes, corners=corners).rectangles,
            self.names[boxes.classes - 1].tolist(),
            origin="predicted",
            score=boxes.scores,
        )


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


def boxes_scorer(classes: Sequence[str]) -> Scorer:
    """F1, precision, recall and average precision, from `box_counts`."""

    def pooled(counts: Counts) -> Metrics:
        right, false, complete, found, wanted, _ = np.moveaxis(counts["boxes"], -1, 0)
        values = {
            "f1": ratio(2 * right, right + false + complete),
            "precision": ratio(right, right + false),
            "recall": ratio(found, wanted),
        }
        metrics = {"f1_macro": mean_of_defined(values["f1"][..., 1:])}
        for name, value in values.items():
            metrics |= per_class(name, value[..., 1:], classes, overall=value[..., 0])
        return metrics

    def within_folds(counts: Counts) -> Metrics:
        """The mean, over true boxes, of the precision at the score that finds each. A miss adds nothing."""
        _, _, complete, _, _, unscored = np.moveaxis(counts["boxes"], -1, 0)
        false, right = np.moveaxis(counts["ranked"].cumsum(axis=-1), -2, 0)
        gains = np.nansum(counts["ranked"][..., 1, :] * ratio(right, right + false), axis=-1)
        return per_class("ap", ratio(gains, complete * (unscored == 0))[..., 1:], classes)

    def true_boxes(counts: Counts) -> Metrics:
        return class_weights("ap", counts["boxes"][..., 1:, 2], classes)

    return Scorer(pooled, within_folds, true_boxes)


def compare_slide(case: Case, prediction: Case, class_map: ClassMap) -> Comparison:
    """A slide's true and predicted boxes, and which of them lie where someone looked."""
    truth = case.areas(class_map)
    searched, complete = shapely.union_all(truth.review.searched), truth.review.complete & truth.reviewed
    true, outlines = _boxes(truth.objects.assign(score=np.nan), searched)
    reported = _predictions(prediction.annotations, class_map).assign(reported=True)
    files = [file for file in map(candidates_file, prediction.entry.annotations) if file.is_file()]
    weak = [_predictions(read_annotations(file, case.slide), class_map) for file in files]
    predicted, shapes = _boxes(pd.concat([reported, *(one.assign(reported=False) for one in weak)]), searched)
    return Comparison(
        true,
        _mostly_in(outlines, truth.reviewed),
        _mostly_in(outlines, complete),
        predicted,
        _mostly_in(shapes, complete),
        shapes["reported"].to_numpy(bool),
    )


def _predictions(annotations: Annotations, class_map: ClassMap) -> pd.DataFrame:
    if annotations.labels("points") and not annotations.labels("areas"):
        raise UserError(
            f"{annotations.title} holds points and no boxes or outlines. Score it with task=points."
        )
    shapes = classified(annotations.shapes, class_map, "areas", annotations.title)
    shapes = shapes[(shapes["class_index"] > 0) & (shapes["class_index"] != IGNORE)]
    column = next((name for name in shapes if name.casefold() == "score"), None)
    scores = pd.to_numeric(shapes[column], errors="coerce") if column else np.nan
    shapes = shapes[["id", "geometry", "class_index"]].assign(score=scores)
    if len(strange := shapes["id"][(shapes["score"] < 0) | (shapes["score"] > 1)]):
        raise UserError(
            f"{annotations.title}, shape {listed(strange)}: a `score` must be from 0 to 1. Rescale or remove it."
        )
    return shapes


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


def draw_boxes(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    """A picture of the boxes that were found, false and missed."""
    truth, compared = case.areas(class_map), compare_slide(case, prediction, class_map)
    region = case.extent if truth.reviewed.is_empty else Box.around(truth.reviewed.bounds)
    picture, window = case.slide.thumbnail(SIDE, region)
    unreviewed = truth.render(window)[0] == IGNORE
    picture[unreviewed] = picture[unreviewed] * 0.55 + np.array(UNREVIEWED) * 0.45

    for index in range(1, len(class_map.names) + 1):
        right, false, wanted, found = compared.verdicts(index)
        for boxes, colour in (
            (compared.true[found & ~compared.true_complete], RIGHT),
            (compared.predicted[right & compared.reported], RIGHT),
            (compared.predicted[false & compared.reported], FALSE),
            (compared.true[wanted & ~found], WRONG),
        ):
            corners = (boxes.corners - [window.x, window.y] * 2) / window.downsample
            for left, top, right_side, bottom in corners.round().astype(int).tolist():
                cv2.rectangle(picture, (left, top), (right_side, bottom), colour, 2)
    return picture
