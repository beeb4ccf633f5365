"""The table of patients' clinical variables."""

from pathlib import Path

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import PATIENT_HEADERS, match_key, one_spelling
from lobule.cohort.manifest import Cohort
from lobule.errors import UserError, listed
from lobule.tables import Table, is_missing, read_table


def read_patients(path: Path | str, id_column: str | None = None) -> pd.DataFrame:
    """A row per patient, indexed by `patient_id`. Columns of numbers are floats, and the rest are text."""
    table = read_table(path, ("patient_id",), {"patient_id": (id_column,) if id_column else PATIENT_HEADERS})
    patients = one_spelling(table.identifiers("patient_id"))
    values = pd.DataFrame(
        {name: _typed(table, name) for name in table.frame if name != "patient_id"}, index=patients.index
    )
    by_patient = values.groupby(patients)
    conflicts = by_patient.nunique() > 1
    if conflicts.any(axis=None):
        first, *others = conflicts.index[conflicts.any(axis="columns")]
        columns = (table.headers[name] for name in conflicts.columns[conflicts.loc[first]])
        also = f" The same goes for {listed(others)}." if others else ""
        raise UserError(
            f"{table.path}, rows {listed(patients.index[patients == first])}: patient {first} has different "
            f"values of {listed(columns)}. Keep one row per patient.{also}"
        )
    return by_patient.first()


def unmatched_patients(table: pd.DataFrame, cohort: Cohort) -> tuple[list[str], list[str]]:
    """The patients that are only in the table, and those that are only in the cohort."""
    in_table, in_cohort = set(map(match_key, table.index)), set(map(match_key, cohort.patients))
    return (
        [name for name in table.index if match_key(name) not in in_cohort],
        [name for name in cohort.patients if match_key(name) not in in_table],
    )


def _typed(table: Table, name: str) -> pd.Series:
    cells = table.frame[name]
    if table.is_numeric(name):
        return pd.Series(table.numbers(name), index=cells.index)
    return one_spelling(cells).mask(is_missing(cells), np.nan)
