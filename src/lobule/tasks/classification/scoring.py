"""Comparing predicted classes and probabilities with true classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lobule.annotations import ClassMap
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.calibration import SCORE_BINS, calibration_metrics, predicted_risks, score_bins
from lobule.evaluation.metrics import kappa, mean_of_defined, per_class, ratio, scorer_with_auc
from lobule.evaluation.tallies import Metrics
from lobule.tables import column_name


def probability_column(name: str) -> str:
    """The name of the column that holds a class's probability."""
    return column_name(f"p_{name}")


def probability_columns(scores: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those columns, for scores (row, class)."""
    return {probability_column(name): scores[:, n].astype(float).round(6) for n, name in enumerate(names)}


def class_counts(
    true: np.ndarray, predicted: np.ndarray, size: int, probabilities: np.ndarray | None
) -> Counts:
    """Tallies of classified items: their confusion matrix, and histograms for AUC and calibration.

    Args:
        true: Class indices, which count from 0 here.
        predicted: Likewise; `size` stands for no prediction.
        size: The number of classes.
        probabilities: (item, class), if there are any.
    """
    confusion, scores = np.zeros((size, size + 1)), np.zeros((size, 2, SCORE_BINS))
    np.add.at(confusion, (true, predicted), 1)
    if probabilities is not None:
        levels = score_bins(probabilities)
        np.add.at(scores, (np.arange(size), (true[:, None] == np.arange(size)).astype(int), levels), 1)
    return {
        "confusion": confusion[:, :-1],
        "unpredicted": confusion[:, -1],
        "scores": scores,
    }


def classification_scorer(classes: Sequence[str]) -> Scorer:
    """F1, accuracy, kappa, calibration and AUC, from `class_counts`."""

    def pooled(counts: Counts) -> Metrics:
        confusion = counts["confusion"]
        unpredicted = counts.get("unpredicted", np.zeros(confusion.shape[:-1]))
        with_none = np.concatenate([confusion, unpredicted[..., None]], axis=-1)
        with_none = np.concatenate([with_none, np.zeros_like(with_none[..., :1, :])], axis=-2)
        right, true, predicted = (
            confusion.diagonal(axis1=-2, axis2=-1),
            confusion.sum(axis=-1) + unpredicted,
            confusion.sum(axis=-2),
        )
        return {
            **per_class("f1", ratio(2 * right, true + predicted), classes),
            **per_class("precision", ratio(right, predicted), classes),
            **per_class("recall", ratio(right, true), classes),
            "balanced_accuracy": mean_of_defined(ratio(right, true)),
            "accuracy": ratio(right.sum(axis=-1), true.sum(axis=-1)),
            "kappa": kappa(with_none),
            **calibration_metrics(predicted_risks(counts), classes),
        }

    return scorer_with_auc(pooled, classes)


def given_probabilities(table: Any, class_map: ClassMap, where: str) -> np.ndarray | None:
    """The probabilities (row, class) in a table's columns, or None if it has none.

    Each column is named after its class or the class's one label. With two classes, one column is enough.
    """
    names, columns = class_map.names, []
    for index, name in enumerate(names, 1):
        labels = [label for label in class_map.targets if class_map.index(label) == index]
        spellings = list(map(probability_column, [name, *(labels if len(labels) == 1 else ())]))
        columns.append(next((column for column in spellings if column in table), spellings[0]))
    present = {column: _numbers(table[column]) for column in columns if column in table}
    if not present:
        return None
    absent = np.full_like(next(iter(present.values())), np.nan)
    given = np.column_stack([present.get(column, absent) for column in columns])
    if len(names) == 2:
        given = np.where(np.isnan(given), 1 - given[:, ::-1], given)
    if len(set(columns)) < len(columns) or not ((given >= 0) & (given <= 1)).all():
        raise UserError(
            f"{where}: each class needs a column of its own with a probability from 0 to 1: {listed(columns)}."
        )
    return given


def _numbers(cells: Any) -> np.ndarray:
    try:
        return np.array([cell.replace(",", ".") if isinstance(cell, str) else cell for cell in cells], float)
    except ValueError:
        return np.full(len(cells), np.inf)
