"""Comparing predicted classes and probabilities with true classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lobule.annotations import ClassMap
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer
from lobule.evaluation.calibration import (
    RISKS,
    SCORE_BINS,
    calibration_allowances,
    calibration_metrics,
    predicted_risks,
    score_bins,
)
from lobule.evaluation.metrics import kappa, mean_of_defined, per_class, ratio, scorer_with_auc
from lobule.evaluation.tallies import Metrics
from lobule.tables import column_name


def probability_column(name: str) -> str:
    """The name of the column that holds a class's probability."""
    return column_name(f"p_{name}")


def probability_columns(scores: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those columns, for scores (row, class)."""
    return {probability_column(name): scores[:, n].astype(float).round(6) for n, name in enumerate(names)}


def threshold_column(name: str) -> str:
    """The name of the column that holds a class's operating point: the probability from which it is called."""
    return column_name(f"threshold_{name}")


def operating_points(histograms: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """For each class that validation cases are both in and out of, the threshold with the highest Youden's index.

    Of equally good thresholds the middle one is taken. `histograms` is the count `scores`.
    """
    points = {}
    for index, (name, each) in enumerate(zip(names, histograms, strict=True)):
        if each.any(axis=1).all():
            negatives_below, positives_below = each.cumsum(axis=1)[:, :-1] / each.sum(axis=1, keepdims=True)
            youden = (negatives_below - positives_below).round(9)
            best = np.flatnonzero(youden == youden.max())
            # The first class rounds the other way, so that the points of two classes mirror each other.
            middle = best[(len(best) - (index == 0)) // 2]
            points[threshold_column(name)] = float(RISKS[middle : middle + 2].mean())
    return points


def class_counts(
    true: np.ndarray,
    predicted: np.ndarray,
    size: int,
    probabilities: np.ndarray | None,
    thresholds: np.ndarray | None = None,
) -> Counts:
    """Tallies of classified items: their confusion matrix, and histograms for AUC and calibration.

    Args:
        true: Class indices, which count from 0 here.
        predicted: Likewise; `size` stands for no prediction.
        size: The number of classes.
        probabilities: (item, class), if there are any.
        thresholds: Each class's operating point, or NaN if it has none.
    """
    confusion, scores = np.zeros((size, size + 1)), np.zeros((size, 2, SCORE_BINS))
    np.add.at(confusion, (true, predicted), 1)
    operating = np.zeros((size, 2, 2))
    if probabilities is not None:
        cells = np.arange(size), (true[:, None] == np.arange(size)).astype(int)
        np.add.at(scores, (*cells, score_bins(probabilities)), 1)
        if thresholds is not None and np.isfinite(thresholds).any():
            np.add.at(operating, (*cells, (probabilities >= thresholds).astype(int)), 1)
            operating[np.isnan(thresholds)] = 0
    return {
        "confusion": confusion[:, :-1],
        "unpredicted": confusion[:, -1],
        "scores": scores,
        "operating": operating,
    }


def _operating_metrics(counts: Counts, classes: Sequence[str]) -> Metrics:
    """Each class against the rest at its operating point. They are undefined unless every case had one."""
    if "operating" not in counts:
        return {}
    (tn, fp), (fn, tp) = np.moveaxis(counts["operating"], (-2, -1), (0, 1))
    complete = np.where(np.isclose(tn + fp + fn + tp, counts["scores"].sum(axis=(-2, -1))), 1.0, np.nan)
    values = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    return {
        f"operating_{name}/{label}": (ratio(right, right + wrong) * complete)[..., index]
        for name, (right, wrong) in values.items()
        for index, label in enumerate(classes)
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
            **_operating_metrics(counts, classes),
        }

    return replace(
        scorer_with_auc(pooled, classes),
        patient_means=("accuracy",),
        allowances=lambda counts: calibration_allowances(predicted_risks(counts), classes),
    )


def given_probabilities(table: Any, class_map: ClassMap, where: str) -> np.ndarray | None:
    """The probabilities (row, class) in a table's columns, or None if it has none.

    With two classes, one column is enough.
    """
    names, columns = class_map.names, _class_columns(table, class_map, probability_column)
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


def given_thresholds(row: Mapping[str, Any], class_map: ClassMap, where: str) -> np.ndarray:
    """Each class's operating point in a row of the predictions' manifest, or NaN if it has none."""
    columns = _class_columns(row, class_map, threshold_column)
    given = _numbers([np.nan if row.get(column, "") == "" else row[column] for column in columns])
    if ((given < 0) | (given > 1)).any():
        raise UserError(f"{where}: {listed(columns)} must each be empty or a probability from 0 to 1.")
    return given


def _class_columns(table: Any, class_map: ClassMap, column_of: Callable[[str], str]) -> list[str]:
    """Each class's column, which is named after the class or its one label."""
    columns = []
    for index, name in enumerate(class_map.names, 1):
        labels = [label for label in class_map.targets if class_map.index(label) == index]
        spellings = list(map(column_of, [name, *(labels if len(labels) == 1 else ())]))
        columns.append(next((column for column in spellings if column in table), spellings[0]))
    return columns


def _numbers(cells: Any) -> np.ndarray:
    try:
        return np.array([cell.replace(",", ".") if isinstance(cell, str) else cell for cell in cells], float)
    except ValueError:
        return np.full(len(cells), np.inf)
