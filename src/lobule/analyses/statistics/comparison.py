"""Whether groups of patients differ, and by how much."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from lobule.analyses.statistics.ranks import false_discovery, rank_test
from lobule.analyses.statistics.sample import Sample, refuse_mixed_patients
from lobule.evaluation.estimates import CONFIDENCE

EFFECTS = [f"{name}{end}" for name in ("cohens_d", "cohens_d_patient") for end in ("", "_low", "_high")]
COLUMNS = ["value", "patients", "slides", "higher", "p_patient", "q_patient", "p_slide", *EFFECTS]


def compare_groups(table: pd.DataFrame, values: Sequence[str], group: str, patient: str) -> pd.DataFrame:
    """A row per value, with `COLUMNS` and `mean/GROUP`. Rows without the value or a group are left out of it.

    `cohens_d` is over rows and `cohens_d_patient` over patient means. Both are the second of `group_names`
    less the first, and NaN unless there are two groups. `higher` is the group with the highest mean.
    """
    refuse_mixed_patients(table, group, patient)
    rows = [{"value": value, **_compared(Sample.of(table, value, group, patient))} for value in values]
    found = pd.DataFrame(rows)
    found = found.reindex(columns=[*COLUMNS, *(name for name in found if name not in COLUMNS)])
    return found.assign(q_patient=false_discovery(found["p_patient"]))


def patient_means(table: pd.DataFrame, values: Sequence[str], patient: str, *traits: str) -> pd.DataFrame:
    """A row per patient: the first of each trait, the number of rows as `slides`, and each value's mean."""
    by_patient = table.groupby(patient)
    parts = [
        by_patient[list(traits)].first(),
        by_patient.size().rename("slides"),
        by_patient[list(values)].mean(),
    ]
    joined = pd.concat(parts, axis="columns")
    return joined.loc[:, ~joined.columns.duplicated(keep="last")].reset_index()


def _compared(sample: Sample) -> dict[str, object]:
    by_group = sample.by_group(sample.means)
    means = {name: part.mean() for name, part in zip(sample.names, by_group, strict=True) if len(part)}
    row: dict[str, object] = {
        "patients": len(sample.means),
        "slides": len(sample.values),
        "higher": max(means, key=means.__getitem__) if len(set(means.values())) > 1 else None,
        "p_patient": rank_test(by_group),
        "p_slide": rank_test(sample.rows_by_group()),
        **{f"mean/{name}": means.get(name, math.nan) for name in sample.names},
    }
    if len(sample.names) == len(means) == 2:
        over_rows = _cohens_d(sample.values, sample.patient_of_row, sample.group_of_patient)
        over_patients = _cohens_d(sample.means, np.arange(len(sample.means)), sample.group_of_patient)
        row |= zip(EFFECTS, (*over_rows, *over_patients), strict=True)
    return row


def _cohens_d(values: np.ndarray, patient_of_row: np.ndarray, group_of_patient: np.ndarray) -> list[float]:
    """With the pooled standard deviation, and an interval from a jackknife over patients."""
    centred = values - values.mean()
    moments = np.stack([np.bincount(patient_of_row, centred**power) for power in range(3)])
    own = moments[:, None, :] * (group_of_patient == np.arange(2)[:, None])
    whole = own.sum(axis=2, keepdims=True)
    count, total, squares = np.concatenate([whole, whole - own], axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = total / count
        within = (squares - total * mean).sum(axis=0)
        within[within <= 1e-12 * squares.sum(axis=0)] = np.nan
        d = (mean[1] - mean[0]) / np.sqrt(within / (count.sum(axis=0) - 2))
    size = len(d) - 1
    margin = stdtrit(size - 2, (1 + CONFIDENCE) / 2) * math.sqrt((size - 1) * d[1:].var())
    return [d[0], d[0] - margin, d[0] + margin]
