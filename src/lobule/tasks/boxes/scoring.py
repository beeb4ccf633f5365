"""F1 and average precision of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lobule.evaluation import Counts, Scorer
from lobule.evaluation.objects import MATCH_IOU
from lobule.evaluation.ratios import mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics
from lobule.tasks.boxes.matching import Boxes, match_boxes

# From 1 down to 0, in thousandths.
SCORE_BINS = 1001


class Verdicts(NamedTuple):
    """Masks over the predictions, and then over the true boxes."""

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
        """Within one class, or ignoring class if `index` is 0."""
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
    """A row ignoring class, then one per class, each matched on its own.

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

    return Scorer(pooled, within_folds)
