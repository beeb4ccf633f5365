"""From scores to points, and how those compare with the reviewed ones."""

from collections.abc import Sequence

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import ClassMap, shape_table
from lobule.cohort.cases import Case
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.metrics import match_points, mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics
from lobule.frame import Box, Window
from lobule.palette import FALSE, RIGHT, WRONG
from lobule.tasks.base import Thresholds
from lobule.tasks.plan import Plan
from lobule.tasks.points.labels import Marks, predicted_points, predicted_table, reviewed_points

# No two nuclei have their centres closer than this.
SEPARATION_UM = 2.0
# Thresholds to choose from. The first is the preset, and wins ties.
CANDIDATES = (0.25, 0.225, 0.275, 0.2, 0.3, 0.15, 0.35, 0.1, 0.4)
# Kept with a model's threshold, which holds only for it.
SMOOTHING, SMOOTHING_UM = "smoothing_um", 1.0

FROC_THRESHOLDS = np.arange(20) / 20
# `froc` is the mean sensitivity at these numbers of false points per square millimetre.
FROC_RATES = (25, 50, 100, 200, 400, 800)

SIDE, MATCH_UM, WRONG_CLASS = 768, 3.0, (0, 220, 255)
LEGEND = (
    "Green dots are cells found, cyan ones found but given the wrong class, and yellow ones false. "
    "Magenta rings are missed cells. The picture matches within 3 µm."
)


def find_peaks(
    scores: np.ndarray, plan: Plan, threshold: float, smoothing: float = SMOOTHING_UM
) -> tuple[Marks, np.ndarray]:
    """The peaks of a map (height, width, class) above `threshold`, as cells at pixel centres, and their heights."""
    smooth = np.atleast_3d(
        cv2.GaussianBlur(np.ascontiguousarray(scores), (0, 0), plan.scale.pixels_in(smoothing))
    )
    heights = smooth.sum(axis=2)
    side = 2 * max(1, round(plan.scale.pixels_in(SEPARATION_UM))) + 1
    tops = (heights > threshold) & (
        heights == cv2.dilate(heights, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))
    )
    # A flat top is one cell.
    centres = cv2.connectedComponentsWithStats(tops.view(np.uint8))[3][1:]
    columns, rows = centres.astype(int).T
    return Marks(centres + 0.5, smooth[rows, columns].argmax(axis=1) + 1), heights[rows, columns]


class PeakDecoder:
    """Turns each peak of the map into a point."""

    def __init__(self, plan: Plan, thresholds: Thresholds, grid: Window) -> None:
        self.plan, self.thresholds, self.grid = plan, thresholds, grid
        self.found = [np.empty((0, 4))]

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        cells, heights = find_peaks(scores, self.plan, self.thresholds["peak"], self.thresholds[SMOOTHING])
        rows, columns = inner
        xy = cells.xy - (columns.start, rows.start)
        own = ((xy >= 0) & (xy < (columns.stop - columns.start, rows.stop - rows.start))).all(axis=1)
        self.found.append(np.column_stack([xy + np.array([column, row]), cells.classes, heights])[own])

    def take(self, last: bool) -> pd.DataFrame:
        found, self.found = np.concatenate(self.found), self.found[:1]
        x, y, classes, heights = found[np.lexsort((found[:, 0], found[:, 1]))].T
        grid, names = self.grid, np.array(self.plan.class_map.names)
        points = shapely.points(grid.x + x * grid.downsample, grid.y + y * grid.downsample)
        return shape_table(
            points, names[classes.astype(int) - 1].tolist(), origin="predicted", score=heights.round(3)
        )


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, match_um: float) -> Counts:
    """Match a slide's predicted points with its reviewed ones, at the model's threshold and along the FROC curve."""
    truth, table = reviewed_points(case, class_map), predicted_table(prediction, class_map)
    predicted, mpp = Marks.of(table), case.slide.require_mpp()
    true_complete, complete = truth.cells.inside(truth.complete), predicted.inside(truth.complete)

    def counts(classes: int, kept: np.ndarray) -> np.ndarray:
        return point_counts(
            truth.cells,
            predicted[kept],
            classes,
            match_um / mpp,
            true_complete,
            complete[kept],
            truth.doubtful.xy,
        )

    scores = table["score"].fillna(1).clip(0, 1).to_numpy(float) if "score" in table else np.ones(len(table))
    passing = (scores >= FROC_THRESHOLDS[:, None]).sum(axis=1)
    by_number = {
        n: counts(0, scores >= threshold)[0, :3]
        for n, threshold in dict(zip(passing, FROC_THRESHOLDS, strict=True)).items()
    }
    area = truth.complete.area * (mpp / 1000) ** 2
    return {
        "points": counts(len(class_map.names), np.ones(len(table), bool)),
        "froc": np.array([[*by_number[n], area] for n in passing]),
    }


def froc_curve(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """False points per square millimetre, and sensitivity, at each threshold from the lowest. Class is ignored."""
    matches, false, misses, area = np.moveaxis(counts["froc"], -1, 0)
    return ratio(false, area), ratio(matches, matches + misses)


def _froc(counts: Counts) -> Metrics:
    if "froc" not in counts:
        return {}
    rates, sensitivity = froc_curve(counts)
    # The best sensitivity that a threshold gives within each rate.
    return {"froc": np.mean([(sensitivity * (rates <= rate)).max(axis=-1) for rate in FROC_RATES], axis=0)}


def point_counts(
    true: Marks,
    predicted: Marks,
    classes: int,
    radius: float,
    true_complete: np.ndarray,
    predicted_complete: np.ndarray,
    doubtful: np.ndarray,
) -> np.ndarray:
    """Tallies of matched points: a row ignoring class, then one per class, each matched on its own.

    Columns: matches, false points, misses and the count's error, where review was complete; then matches and
    true points anywhere, which serve recall alone.

    Args:
        true_complete: Whether each true point lies where every class was searched for; `predicted_complete` likewise.
        doubtful: Positions of ignored points. A prediction that matches one is not false.
    """
    rows = []
    for index in range(classes + 1):
        own_true, own_predicted = ((marks.classes == index) | (index == 0) for marks in (true, predicted))
        xy, complete = predicted.xy[own_predicted], true_complete[own_true]
        partner = match_points(true.xy[own_true], xy, radius)
        matched = partner >= 0
        unmatched = predicted_complete[own_predicted]
        unmatched[partner[matched]] = False
        false = unmatched.sum() - (match_points(doubtful, xy[unmatched], radius) >= 0).sum()
        misses = (~matched & complete).sum()
        rows.append(
            [(matched & complete).sum(), false, misses, abs(false - misses), matched.sum(), len(matched)]
        )
    return np.array(rows, float)


def points_scorer(classes: Sequence[str]) -> Scorer:
    """F1, precision, recall, count error and FROC, from `tally_slide`."""

    def pooled(counts: Counts) -> Metrics:
        matches, false, misses, miscount, found, true = np.moveaxis(counts["points"], -1, 0)
        values = {
            "f1": ratio(2 * matches, 2 * matches + false + misses),
            "precision": ratio(matches, matches + false),
            "recall": ratio(found, true),
            "count_error": ratio(miscount, matches + misses),
        }
        metrics = {"f1_macro": mean_of_defined(values["f1"][..., 1:])}
        for name, value in values.items():
            metrics |= per_class(name, value[..., 1:], classes, overall=value[..., 0])
        return metrics

    def true_points(counts: Counts) -> Metrics:
        return {"froc": counts["froc"][..., 0, [0, 2]].sum(axis=-1)} if "froc" in counts else {}

    return Scorer(pooled, _froc, true_points)


def draw_points(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    """A picture of found, false and missed cells: at most `SIDE` level-0 pixels across, so that each is visible."""
    reviewed = reviewed_points(case, class_map)
    truth, extent = reviewed.cells, case.extent
    middle = truth.xy[len(truth.xy) // 2] if len(truth.xy) else extent[:2]
    last = np.maximum(extent[:2], np.array(extent.corners[2:]) - SIDE)
    x, y = np.clip(np.array(middle) - SIDE // 2, extent[:2], last).astype(int).tolist()
    picture, window = case.slide.thumbnail(SIDE, Box(x, y, SIDE, SIDE).within(extent))
    found = predicted_points(prediction, class_map)
    truth, found = (marks[marks.inside(shapely.box(*window.corners))] for marks in (truth, found))
    partner = match_points(truth.xy, found.xy, MATCH_UM / case.slide.require_mpp())
    matched, agree = partner >= 0, truth.classes == np.append(found.classes, 0)[partner]
    false = found.inside(reviewed.complete) & ~np.isin(np.arange(len(found.xy)), partner)
    for places, colour, radius, thickness in (
        (found.xy[partner[agree]], RIGHT, 3, cv2.FILLED),
        (found.xy[partner[matched & ~agree]], WRONG_CLASS, 3, cv2.FILLED),
        (found.xy[false], FALSE, 3, cv2.FILLED),
        (truth.xy[~matched], WRONG, 6, 2),
    ):
        for place in (places - window[:2]).astype(int).tolist():
            cv2.circle(picture, place, radius, colour, thickness, cv2.LINE_AA)
    return picture
