"""Comparing a slide's predicted points with its reviewed ones."""

from collections.abc import Sequence

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.matching import match_points
from lobule.evaluation.ratios import mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics
from lobule.tasks.points.reviewed import Marks, predicted_table, reviewed_points

FROC_THRESHOLDS = np.arange(20) / 20
# `froc` is the mean sensitivity at these numbers of false points per square millimetre.
FROC_RATES = (25, 50, 100, 200, 400, 800)


def tally_slide(case: Case, prediction: Case, class_map: ClassMap, match_um: float) -> Counts:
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

    return Scorer(pooled, _froc)
