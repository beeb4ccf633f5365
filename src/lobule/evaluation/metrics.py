"""The metrics, as functions of counts. An undefined value is NaN, never 0 or 1."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import shapely
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from lobule.annotations.classes import label_key
from lobule.errors import UserError
from lobule.evaluation.tallies import Counts, Metrics, Scorer

# Arithmetic in which an undefined value stays undefined (NaN) rather than becoming 0 or 1.


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, which is undefined (NaN) where the denominator is zero."""
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    return np.divide(numerator, denominator, out=np.full(shape, np.nan), where=denominator > 0)


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, leaving out what is undefined."""
    return ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def per_class(
    name: str, values: np.ndarray, classes: Sequence[str], overall: np.ndarray | None = None
) -> Metrics:
    """`name/class` for each class on the last axis, and `name`, which is their mean unless given."""
    named = {f"{name}/{label}": values[..., index] for index, label in enumerate(classes)}
    return {name: mean_of_defined(values) if overall is None else overall, **named}


def with_classes(values: Metrics, classes: Sequence[str]) -> Metrics:
    """`name` and `name/class` for values whose last axis has all objects whatever their class, and then each class."""
    named = (per_class(name, value[..., 1:], classes, value[..., 0]) for name, value in values.items())
    return {name: value for metrics in named for name, value in metrics.items()}


# Metrics of ranked scores, from histograms (..., negative or positive, score bin).


def auc(histograms: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative; scores in one bin are ties and count half."""
    negatives, positives = histograms[..., 0, :], histograms[..., 1, :]
    beaten = np.cumsum(negatives, axis=-1) - negatives / 2
    return ratio((positives * beaten).sum(axis=-1), positives.sum(axis=-1) * negatives.sum(axis=-1))


def comparable_pairs(histograms: np.ndarray) -> np.ndarray:
    """The number of pairs of a negative and a positive, on which an AUC rests."""
    return histograms.sum(axis=-1).prod(axis=-1)


def class_weights(name: str, weights: np.ndarray, classes: Sequence[str]) -> Metrics:
    """A `Scorer`'s fold weights for `name/class`, from the classes on the last axis."""
    return {f"{name}/{label}": weights[..., index] for index, label in enumerate(classes)}


def scorer_with_auc(pooled: Callable[[Counts], Metrics], classes: Sequence[str]) -> Scorer:
    """A scorer of `pooled`, and of each class's AUC from the histograms in the count `scores`."""
    return Scorer(
        pooled,
        lambda counts: per_class("auc", auc(counts["scores"]), classes),
        lambda counts: class_weights("auc", comparable_pairs(counts["scores"]), classes),
    )


# Metrics of confusion matrices (..., truth, prediction) in which index 0 is background.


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
        (confusion @ predicted.T * truth.T).sum(axis=-2)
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
    if len(classes) > 1:
        areas = (tp + fn) * np.isfinite(values["dice"])
        metrics["dice_weighted"] = ratio(np.nansum(values["dice"] * areas, axis=-1), areas.sum(axis=-1))
    one_against_rest = np.stack([np.stack([tn, fp], -1), np.stack([fn, tp], -1)], -2)
    overall = np.where((fp + tn > 0).any(axis=-1), kappa(confusion), np.nan)
    return metrics | per_class("kappa", kappa(one_against_rest) * needs_negatives, classes, overall)


# Pairing true and predicted points.

# The radius is inclusive, also after microns have been turned into pixels.
ROUNDING = 1e-9


def match_points(true: np.ndarray, predicted: np.ndarray, radius: float) -> np.ndarray:
    """The largest one-to-one matching within `radius`: each true point's prediction, or -1.

    Pairing the nearest first would be simpler, and would miss matches in crowds.
    """
    near = KDTree(true).sparse_distance_matrix(
        KDTree(predicted), radius * (1 + ROUNDING), output_type="ndarray"
    )
    pairs = near["i"].astype(np.int32), near["j"].astype(np.int32)
    graph = sparse.csr_array((np.ones(len(near)), pairs), shape=(len(true), len(predicted)))
    return maximum_bipartite_matching(graph, perm_type="column")


# Grades' numbers, which predicted lesion is which drawn one, and a patient's grade.

# Above one half, an object can match only one other.
MATCH_IOU = 0.5
# The name of the manifest's column, and the value that Wetstein et al. chose.
PERCENTILE, PRESET_PERCENTILE = "percentile", 80.0
NUMBERS = {"low": 1, "intermediate": 2, "moderate": 2, "high": 3, "i": 1, "ii": 2, "iii": 3, "iv": 4, "v": 5}


def grade_number(name: str) -> int | None:
    """2 for `2`, `G2`, `Grade II` or `intermediate`."""
    key = re.sub(r"nuclear|grade|dcis|^g(?=\d)|[-_:]", "", label_key(name))
    return int(key) if key.isdecimal() else NUMBERS.get(key)


def grade_numbers(names: Sequence[str]) -> list[int]:
    """What stands for each grade in a shape's `grade` measurement: its own number, or else its place from 1."""
    numbers = [number for number in map(grade_number, names) if number is not None]
    return numbers if len(set(numbers)) == len(names) else list(range(1, len(names) + 1))


def match_lesions(drawn: pd.DataFrame, predicted: pd.DataFrame) -> pd.DataFrame:
    """One-to-one pairs of row positions, `drawn` and `predicted`, whose `iou` is above one half."""
    first, second = drawn["geometry"].to_numpy(), predicted["geometry"].to_numpy()
    rows, partners = shapely.STRtree(second).query(first, predicate="intersects")
    common = shapely.area(shapely.intersection(first[rows], second[partners]))
    iou = common / (shapely.area(first[rows]) + shapely.area(second[partners]) - common)
    same_id = drawn["id"].to_numpy()[rows] == predicted["id"].to_numpy()[partners]
    pairs = pd.DataFrame({"drawn": rows, "predicted": partners, "iou": iou})
    # Outlines may overlap each other, and then one can match two.
    pairs = pairs.iloc[np.lexsort((~same_id, -iou.round(6)))]
    return pairs[pairs["iou"] > MATCH_IOU].drop_duplicates("drawn").drop_duplicates("predicted")


def read_percentile(given: object) -> float:
    """The percentile in a manifest's cell, or the preset if that is empty."""
    text = str(PRESET_PERCENTILE if given in (None, "") else given)
    percentile = float(pd.to_numeric(text.replace(",", "."), errors="coerce"))
    if not 0 <= percentile <= 100:
        raise UserError(f"percentile={given} is out of range. It must be from 0 to 100.")
    return percentile


def grade_at(counts: np.ndarray, percentile: float) -> int:
    """The index of the grade that the lesion at this percentile has, by nearest rank. 100 is the highest."""
    rank = max(1, np.ceil(percentile / 100 * counts.sum() - 1e-9))
    return int(np.searchsorted(counts.cumsum(), rank))
