"""What a detector found below its threshold. Those candidates complete the FROC curve and average precision."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.annotations import Annotations, read_annotations
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed


def candidates_file(shapes: Path) -> Path:
    """The file of candidates that lies beside a file of predicted shapes."""
    return shapes.with_suffix(".candidates.parquet")


def with_candidates(prediction: Case, select: Callable[[Annotations], pd.DataFrame]) -> pd.DataFrame:
    """The predicted shapes that `select` picks, and then the candidates.

    The columns are `geometry`, `class_index`, `score` (NaN if there is none) and `reported` (false for a candidate).
    """
    files = [file for file in map(candidates_file, prediction.entry.annotations) if file.is_file()]
    sources = [prediction.annotations, *(read_annotations(file, prediction.slide) for file in files)]
    tables = [_scored(select(each), each.title).assign(reported=not n) for n, each in enumerate(sources)]
    return pd.concat(tables, ignore_index=True)


def _scored(shapes: pd.DataFrame, where: str) -> pd.DataFrame:
    column = next((name for name in shapes if name.casefold() == "score"), None)
    scores = pd.to_numeric(shapes[column], errors="coerce") if column else np.nan
    shapes = shapes[["id", "geometry", "class_index"]].assign(score=scores)
    if len(strange := shapes["id"][(shapes["score"] < 0) | (shapes["score"] > 1)]):
        raise UserError(
            f"{where}, shape {listed(strange)}: a `score` must be from 0 to 1. Rescale or remove it."
        )
    return shapes
