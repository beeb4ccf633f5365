"""Metrics as users get them."""

from pathlib import Path

import numpy as np
import pandas as pd

from lobule.evaluation.estimates import Estimate, values_by
from lobule.evaluation.tallies import Scorer, Tallies
from lobule.files import write_json


def write_metrics(path: Path, metrics: dict[str, Estimate]) -> None:
    write_json(path, {name: metric._asdict() for name, metric in metrics.items()})


def fold_table(by_fold: dict[str, dict[str, Estimate]]) -> pd.DataFrame:
    rows = [(fold, name, *metric) for fold, each in by_fold.items() for name, metric in each.items()]
    return pd.DataFrame(rows, columns=["fold", "metric", *Estimate._fields])


def by_patient(tallies: Tallies, scorer: Scorer) -> pd.DataFrame:
    table = pd.DataFrame(
        {"patient_id": np.unique(tallies.patients), **values_by(tallies, scorer, tallies.patients)}
    )
    folds = pd.Series(tallies.folds).groupby(tallies.patients).agg(" ".join)
    table.insert(1, "fold", table["patient_id"].map(folds))
    return table
