"""Comparing an image's predicted label and probabilities with its true label."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from lobule.annotations import ClassMap
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.confusion import kappa
from lobule.evaluation.ranking import auc
from lobule.evaluation.ratios import mean_of_defined, per_class, ratio
from lobule.evaluation.tallies import Metrics
from lobule.tables import column_name
from lobule.tasks.classification.targets import class_of

# Bins of log-odds, since confident scores crowd at 0 and 1.
SCORE_BINS, LARGEST_LOG_ODDS = 1024, 16
CALIBRATION_BINS = 10


def probability_column(name: str) -> str:
    return column_name(f"p_{name}")


def tally_image(truth: Entry, prediction: Entry, class_map: ClassMap) -> Counts:
    true, predicted = class_of(truth, class_map), class_of(prediction, class_map)
    if predicted is None and true is not None:
        raise UserError(
            f"Slide {truth.slide_id}: the predicted label '{prediction.label}' is ignored. Predict a class."
        )
    rows = slice(0 if true is None else 1)
    probabilities = _probabilities(prediction, class_map)
    return class_counts(
        np.array([true or 0])[rows] - 1,
        np.array([predicted or 0])[rows] - 1,
        len(class_map.names),
        None if probabilities is None else probabilities[rows],
    )


def class_counts(
    true: np.ndarray, predicted: np.ndarray, size: int, probabilities: np.ndarray | None
) -> Counts:
    """Classes count from 0 here, and `probabilities` has a row per image."""
    confusion, scores = np.zeros((size, size)), np.zeros((size, 2, SCORE_BINS))
    calibration = np.zeros((CALIBRATION_BINS, 3))
    np.add.at(confusion, (true, predicted), 1)
    if probabilities is not None:
        levels = (
            ((logit(probabilities) / LARGEST_LOG_ODDS + 1) / 2 * SCORE_BINS)
            .clip(0, SCORE_BINS - 1)
            .astype(int)
        )
        np.add.at(scores, (np.arange(size), (true[:, None] == np.arange(size)).astype(int), levels), 1)
        confidence = probabilities[np.arange(len(true)), predicted]
        bins = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
        np.add.at(calibration, bins, np.column_stack([np.ones(len(true)), true == predicted, confidence]))
    return {"confusion": confusion, "scores": scores, "calibration": calibration}


def classification_scorer(classes: Sequence[str]) -> Scorer:
    def pooled(counts: Counts) -> Metrics:
        confusion = counts["confusion"]
        right, true, predicted = (
            confusion.diagonal(axis1=-2, axis2=-1),
            confusion.sum(axis=-1),
            confusion.sum(axis=-2),
        )
        images, hits, confidence = np.moveaxis(counts["calibration"], -1, 0)
        return {
            **per_class("f1", ratio(2 * right, true + predicted), classes),
            **per_class("precision", ratio(right, predicted), classes),
            **per_class("recall", ratio(right, true), classes),
            "balanced_accuracy": mean_of_defined(ratio(right, true)),
            "accuracy": ratio(right.sum(axis=-1), true.sum(axis=-1)),
            "kappa": kappa(confusion),
            "calibration_error": ratio(np.abs(hits - confidence).sum(axis=-1), images.sum(axis=-1)),
        }

    return Scorer(pooled, lambda counts: per_class("auc", auc(counts["scores"]), classes))


def _probabilities(prediction: Entry, class_map: ClassMap) -> np.ndarray | None:
    """One row. A column may be named after its class or after the class's one label; of two, either will do."""
    names, columns = class_map.names, []
    for index, name in enumerate(names, 1):
        labels = [label for label in class_map.targets if class_map.index(label) == index]
        spellings = list(map(probability_column, [name, *(labels if len(labels) == 1 else ())]))
        columns.append(next((column for column in spellings if column in prediction.extra), spellings[0]))
    if not any(column in prediction.extra for column in columns):
        return None
    try:
        given = np.array(
            [float(str(prediction.extra.get(column, "nan")).replace(",", ".")) for column in columns]
        )
    except ValueError:
        given = np.full(len(names), np.nan)
    if len(names) == 2:
        given = np.where(np.isnan(given), 1 - given[::-1], given)
    if len(set(columns)) < len(columns) or not ((given >= 0) & (given <= 1)).all():
        raise UserError(
            f"Slide {prediction.slide_id}: each class needs a column of its own "
            f"with a probability from 0 to 1: {listed(columns)}."
        )
    return given[None]
