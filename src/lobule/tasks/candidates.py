"""What a detector found below its threshold. Those candidates complete the FROC curve and average precision."""

from pathlib import Path

import numpy as np
import pandas as pd

from lobule.annotations import IGNORE, ClassMap, classified, read_annotations
from lobule.annotations.table import Kind
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed


def candidates_file(shapes: Path) -> Path:
    """The file of candidates that lies beside a file of predicted shapes."""
    return shapes.with_suffix(".candidates.parquet")


def with_candidates(
    predicted: pd.DataFrame, prediction: Case, class_map: ClassMap, kind: Kind
) -> pd.DataFrame:
    """A slide's `predicted` shapes of foreground classes, and then its candidates.

    The columns are `geometry`, `class_index`, `score` (NaN if there is none) and `reported` (false for a candidate).
    """
    tables = [_scored(predicted, prediction.annotations.title).assign(reported=True)]
    for file in filter(Path.is_file, map(candidates_file, prediction.entry.annotations)):
        weak = read_annotations(file, prediction.slide).shapes
        # In a chain of models, they may be those of a stage that isn't being scored.
        weak = classified(
            weak[~weak["label"].isin(class_map.unknown(weak["label"].unique()))], class_map, kind
        )
        tables.append(_scored(weak, file.name).assign(reported=False))
    shapes = pd.concat(tables, ignore_index=True)
    return shapes[(shapes["class_index"] > 0) & (shapes["class_index"] != IGNORE)]


def _scored(shapes: pd.DataFrame, where: str) -> pd.DataFrame:
    column = next((name for name in shapes if name.casefold() == "score"), None)
    scores = pd.to_numeric(shapes[column], errors="coerce") if column else np.nan
    shapes = shapes[["id", "geometry", "class_index"]].assign(score=scores)
    if len(strange := shapes["id"][(shapes["score"] < 0) | (shapes["score"] > 1)]):
        raise UserError(
            f"{where}, shape {listed(strange)}: a `score` must be from 0 to 1. Rescale or remove it."
        )
    return shapes
