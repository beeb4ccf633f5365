"""Metrics of confusion matrices (..., truth, prediction) in which index 0 is background."""

from collections.abc import Sequence

import numpy as np

from lobule.evaluation.ratios import per_class, ratio
from lobule.evaluation.tallies import Metrics


def kappa(confusion: np.ndarray, power: int = 0) -> np.ndarray:
    """Cohen's kappa: unweighted, or with disagreements weighted by their distance to the `power` 1 or 2."""
    steps = np.abs(np.subtract.outer(*[np.arange(confusion.shape[-1])] * 2))
    weights = steps**power * (steps > 0)
    by_chance = (confusion.sum(axis=-1) @ weights * confusion.sum(axis=-2)).sum(axis=-1)
    return 1 - ratio((confusion * weights).sum(axis=(-2, -1)) * confusion.sum(axis=(-2, -1)), by_chance)


def outcomes(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """True positives, false positives, false negatives and true negatives of each foreground class."""
    member = np.eye(confusion.shape[-1])[1:]
    # Sums rather than differences, so that counts weighted by area give exact zeros.
    tp, fp, fn, tn = (
        np.einsum("...tp,ct,cp->...c", confusion, truth, predicted, optimize=True)
        for truth, predicted in (
            (member, member),
            (1 - member, member),
            (member, 1 - member),
            (1 - member, 1 - member),
        )
    )
    return tp, fp, fn, tn


def confusion_metrics(confusion: np.ndarray, one_sided: np.ndarray, classes: Sequence[str]) -> Metrics:
    """`one_sided` counts slides where only positives were reviewed, which speak to sensitivity alone."""
    tp, fp, fn, tn = outcomes(confusion)
    found, _, missed, _ = outcomes(confusion + one_sided)
    # Without reviewed negatives no prediction can be a false positive, and these would flatter.
    needs_negatives = np.where(fp + tn > 0, 1.0, np.nan)
    present = np.where(tp + fp + fn > 0, 1.0, np.nan)
    values = {
        "dice": ratio(2 * tp, 2 * tp + fp + fn) * needs_negatives,
        "iou": ratio(tp, tp + fp + fn) * needs_negatives,
        "ppv": ratio(tp, tp + fp) * needs_negatives,
        "npv": ratio(tn, tn + fn) * needs_negatives * present,
        "tpr": ratio(found, found + missed),
        "tnr": ratio(tn, tn + fp) * present,
        "fpr": ratio(fp, tn + fp) * present,
        "fnr": ratio(missed, found + missed),
    }
    metrics = {key: value for name in values for key, value in per_class(name, values[name], classes).items()}
    one_against_rest = np.stack([np.stack([tn, fp], -1), np.stack([fn, tp], -1)], -2)
    overall = np.where((fp + tn > 0).any(axis=-1), kappa(confusion), np.nan)
    return metrics | per_class("kappa", kappa(one_against_rest) * needs_negatives, classes, overall)
