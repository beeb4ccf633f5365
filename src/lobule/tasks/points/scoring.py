"""Comparing a slide's predicted points with its reviewed ones."""

from collections.abc import Sequence

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.matching import match_points
from lobule.evaluation.ratios import mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics
from lobule.tasks.points.reviewed import Marks, predicted_points, reviewed_points


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, match_um: float) -> Counts:
    truth, predicted = reviewed_points(case, class_map), predicted_points(prediction, class_map)
    radius = match_um / case.slide.require_mpp()
    complete = truth.cells.inside(truth.complete), predicted.inside(truth.complete)
    return {
        "points": point_counts(
            truth.cells, predicted, len(class_map.names), radius, *complete, truth.doubtful.xy
        )
    }


def point_counts(
    true: Marks,
    predicted: Marks,
    classes: int,
    radius: float,
    true_complete: np.ndarray,
    predicted_complete: np.ndarray,
    doubtful: np.ndarray,
) -> np.ndarray:
    """A row ignoring class, then one per class, each matched on its own.

    Columns: matches, false points, misses and the count's error, where review was complete; then matches and
    true points anywhere, which serve recall alone.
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

    return Scorer(pooled)
