"""How predicted points compare with the reviewed ones."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.metrics import match_points, mean_of_defined, ratio, with_classes
from lobule.evaluation.objects import FROC_THRESHOLDS, densities, froc_curve
from lobule.evaluation.tallies import Metrics
from lobule.frame import Box
from lobule.palette import FALSE, FOUND, MISSED, Verdict
from lobule.tasks.base import Judged
from lobule.tasks.candidates import with_candidates
from lobule.tasks.points.labels import Marks, predicted_points, predicted_table, reviewed_points

# `froc` is the mean sensitivity at these numbers of false points per square millimetre.
FROC_RATES = (25, 50, 100, 200, 400, 800)

SIDE, MATCH_UM, WRONG_CLASS = 768, 3.0, Verdict("the wrong class", (0, 220, 255))
LEGEND = (
    "Green dots are cells found, cyan ones found but given the wrong class, and yellow ones false. "
    "Magenta rings are missed cells. The picture matches within 3 µm."
)


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, match_um: float) -> Counts:
    """Match a slide's predicted points with its reviewed ones, at the model's threshold and along the FROC curve."""
    truth = reviewed_points(case, class_map)
    table = with_candidates(predicted_table(prediction, class_map), prediction, class_map, "points")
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

    scores = table["score"].fillna(1).to_numpy(float)
    passing = (scores >= FROC_THRESHOLDS[:, None]).sum(axis=1)
    by_number = {
        n: counts(0, scores >= threshold)[0, :3]
        for n, threshold in dict(zip(passing, FROC_THRESHOLDS, strict=True)).items()
    }
    area = truth.complete.area * (mpp / 1000) ** 2
    return {
        "points": counts(len(class_map.names), table["reported"].to_numpy(bool)),
        "froc": np.array([[*by_number[n], area] for n in passing]),
    }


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
        return {"f1_macro": mean_of_defined(values["f1"][..., 1:])} | with_classes(values, classes)

    def true_points(counts: Counts) -> Metrics:
        return {"froc": counts["froc"][..., 0, [0, 2]].sum(axis=-1)} if "froc" in counts else {}

    def measures(counts: Counts) -> Metrics:
        matches, false, misses = np.moveaxis(counts["points"][..., :3], -1, 0)
        return densities(matches + misses, matches + false, counts, classes)

    means = ("f1_macro", "f1", "precision", "recall", "count_error")
    return Scorer(pooled, _froc, true_points, patient_means=means, measures=measures)


def judge_points(case: Case, prediction: Case, class_map: ClassMap, match_um: float) -> Judged:
    """The predicted points that are right, of the wrong class and false, and the true ones that were missed."""
    reviewed, found = reviewed_points(case, class_map), predicted_points(prediction, class_map)
    truth, radius = reviewed.cells, match_um / case.slide.require_mpp()
    partner = match_points(truth.xy, found.xy, radius)
    matched, agree = partner >= 0, truth.classes == np.append(found.classes, 0)[partner]
    spare = found.xy[found.inside(reviewed.complete) & ~np.isin(np.arange(len(found.xy)), partner)]
    excused = match_points(reviewed.doubtful.xy, spare, radius)
    return {
        FOUND: shapely.points(found.xy[partner[agree]]),
        WRONG_CLASS: shapely.points(found.xy[partner[matched & ~agree]]),
        Verdict("false", FALSE): shapely.points(np.delete(spare, excused[excused >= 0], axis=0)),
        MISSED: shapely.points(truth.xy[~matched]),
    }


def draw_points(case: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
    """A picture of found, false and missed cells: at most `SIDE` level-0 pixels across, so that each is visible."""
    truth, extent = reviewed_points(case, class_map).cells, case.extent
    middle = truth.xy[len(truth.xy) // 2] if len(truth.xy) else extent[:2]
    last = np.maximum(extent[:2], np.array(extent.corners[2:]) - SIDE)
    x, y = np.clip(np.array(middle) - SIDE // 2, extent[:2], last).astype(int).tolist()
    picture, window = case.slide.thumbnail(SIDE, Box(x, y, SIDE, SIDE).within(extent))
    for verdict, points in judge_points(case, prediction, class_map, MATCH_UM).items():
        radius, thickness = (6, 2) if verdict == MISSED else (3, cv2.FILLED)
        places = shapely.get_coordinates(points) - window[:2]
        for place in places[((places >= 0) & (places <= SIDE)).all(axis=1)].astype(int).tolist():
            cv2.circle(picture, place, radius, verdict.colour, thickness, cv2.LINE_AA)
    return picture
