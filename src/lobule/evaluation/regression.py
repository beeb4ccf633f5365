"""Scores for a predicted number: its errors, the share of variance explained, and the correlation."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from lobule.evaluation.estimates import ROUNDING, counts_by_patient
from lobule.evaluation.metrics import ratio
from lobule.evaluation.tallies import Counts, Metrics, Scorer, Tallies


def regression_tallies(
    fold: str, patients: Iterable[str], true: np.ndarray, predicted: np.ndarray
) -> Tallies:
    """One fold's tallies: for each patient, the sums over their rows that the metrics need."""
    rows = pd.DataFrame({"rows": 1.0, "true": true, "predicted": predicted, "product": true * predicted})
    rows = rows.assign(true_squares=true**2, predicted_squares=predicted**2)
    rows = rows.assign(errors=np.abs(true - predicted), error_squares=(true - predicted) ** 2)
    sums = rows.groupby(np.array(list(patients))).sum()
    counts = {str(name): sums[name].to_numpy() for name in sums}
    return Tallies(sums.index.to_numpy(str), np.full(len(sums), fold), counts)


def regression_scorer() -> Scorer:
    """`mae` and `rmse` in the target's units, `r2`, and Pearson's `correlation`."""
    return Scorer(_errors, within_folds=_agreement, jointly=_agreement_without_each)


def _errors(sums: Counts) -> Metrics:
    return {
        "mae": ratio(sums["errors"], sums["rows"]),
        "rmse": np.sqrt(ratio(sums["error_squares"], sums["rows"])),
    }


def _agreement(sums: Counts) -> Metrics:
    def about_means(products: str, first: str, second: str) -> np.ndarray:
        found = sums[products] - ratio(sums[first] * sums[second], sums["rows"])
        return np.where(np.abs(found) > ROUNDING * np.abs(sums[products]), found, 0.0)

    true, predicted = (about_means(f"{name}_squares", name, name) for name in ("true", "predicted"))
    return {
        "r2": 1 - ratio(sums["error_squares"], true),
        "correlation": ratio(
            about_means("product", "true", "predicted"), np.sqrt((true * predicted).clip(min=0))
        ),
    }


def _agreement_without_each(tallies: Tallies) -> dict[str, tuple[float, np.ndarray]]:
    """Over all folds together. These sums can be negative, which the usual jackknife of counts doesn't allow."""
    each = counts_by_patient(tallies)
    everyone = _agreement({name: sums.sum() for name, sums in each.items()})
    without = _agreement({name: sums.sum() - sums for name, sums in each.items()})
    return {name: (float(everyone[name]), without[name]) for name in everyone}
