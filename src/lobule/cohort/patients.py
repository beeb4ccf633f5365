"""The table of patients' clinical variables."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import PATIENT, match_key, one_spelling, read_patient_rows
from lobule.cohort.manifest import Cohort
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.tables import Table, is_missing, parse_numbers

# What one patient can have several of. Registries such as the GDC then repeat the patient's row for each.
_REPEATABLE = re.compile(
    r"(diagnoses|exposures|family_histories|pathology_details|molecular_tests)_.*"
    r"|(.*_)?(treatments?|(chemo|radio)?therapy|therapeutic|drugs?|regimen|radiation|follow_ups)(_.*)?"
    r"|initial_disease_status|number_of_cycles|route_of_administration"
)
# A number that is only known to lie beyond a limit. 3+ is rather a staining score.
_BOUND = r"([<>\u2264\u2265]=?|over|under|above|below)\s*-?\d[\d.,]*\s*%?|\d{2,}\s*\+"
_WITH_UNIT = r"[<>]?\s*\d[\d.,]*\s*(%|[mcuµ]m|kg|y|yrs?|years?|months?|days?)"


def read_patients(path: Path | str, id_column: str | None = None) -> pd.DataFrame:
    """A row per patient, indexed by `patient_id`. Columns of numbers are floats, and the rest are text.

    `id_column` is the header of the patients' ids, if it is not a usual one.
    """
    patients, warnings = scan_patients(path, id_column)
    for warning in warnings:
        say(f"Warning  {warning}", style="yellow")
    return patients


def scan_patients(path: Path | str, id_column: str | None = None) -> tuple[pd.DataFrame, list[str]]:
    """What `read_patients` returns, and its warnings about columns of numbers that had to be read as text."""
    table = read_clinical_rows(path, id_column)
    patients = one_spelling(table.identifiers(PATIENT))
    values = pd.DataFrame(
        {name: typed_column(table, name) for name in table.frame if name != PATIENT}, index=patients.index
    )
    by_patient = values.groupby(patients)
    differs = by_patient.nunique() > 1
    repeated = [name for name in differs if differs[name].any() and _REPEATABLE.fullmatch(name)]
    _refuse_conflicts(table, patients, differs.drop(columns=repeated))
    merged = by_patient.first()
    for name in repeated:
        cells = one_spelling(table.frame[name][values[name].notna()])
        merged[name] = cells.groupby(patients).agg(lambda own: " + ".join(sorted(set(own))))
    warnings = [
        f"{table.path}, row {listed(strays.index, 5)}: {table.headers[name]} has "
        f"{listed(map(repr, strays.unique()), 5)} where plain numbers are expected, so it is read as categories "
        "and not as a measurement. To use it as one, write a plain number or nothing there."
        for name in values
        if len(strays := text_among_numbers(values[name]))
    ]
    return merged, warnings


def read_clinical_rows(path: Path | str, id_column: str | None) -> Table:
    """The clinical table as it is written, with the patients' ids as `patient_id`."""
    return read_patient_rows(path, id_column, setting="patient_column", row_per_patient=True)


def unmatched_patients(table: pd.DataFrame, cohort: Cohort) -> tuple[list[str], list[str]]:
    """The patients that are only in the table, and those that are only in the cohort."""
    in_table, in_cohort = set(map(match_key, table.index)), set(map(match_key, cohort.patients))
    return (
        [name for name in table.index if match_key(name) not in in_cohort],
        [name for name in cohort.patients if match_key(name) not in in_table],
    )


def typed_column(table: Table, name: str) -> pd.Series:
    """Floats if the column holds only numbers, and otherwise text. Missing values are NaN."""
    cells = table.frame[name]
    if table.is_numeric(name):
        return pd.Series(table.numbers(name), index=cells.index)
    return one_spelling(cells).mask(is_missing(cells), np.nan)


def text_among_numbers(column: pd.Series) -> pd.Series:
    """The cells, such as `>50` or `45 y`, that keep a typed column of measurements from being numbers.

    Empty for a column that is numbers already, or that is plainly categories or codes.
    """
    if pd.api.types.is_numeric_dtype(column) or not column.str.contains("[0-9]").any():
        return column.iloc[:0]
    cells = column.dropna().astype("str")
    numbers, problems = parse_numbers(cells.reset_index(drop=True).to_frame("cells"), "cells")
    strays, count = cells.iloc[list(problems)], np.isfinite(numbers).sum()
    if strays.nunique() > 2 and strays.str.fullmatch(_WITH_UNIT, case=False).all():
        return strays
    if not count or cells.str.fullmatch("0[0-9]+").any() or strays.str.fullmatch(r"[0-3]\+").all():
        return strays.iloc[:0]
    return (
        strays if len(strays) < count or strays.str.fullmatch(_BOUND, case=False).all() else strays.iloc[:0]
    )


def _refuse_conflicts(table: Table, patients: pd.Series, conflicts: pd.DataFrame) -> None:
    if conflicts.any(axis=None):
        first, *others = conflicts.index[conflicts.any(axis="columns")]
        columns = (table.headers[name] for name in conflicts.columns[conflicts.loc[first]])
        also = f" The same goes for {listed(others)}." if others else ""
        raise UserError(
            f"{table.path}, rows {listed(patients.index[patients == first])}: patient {first} has different "
            f"values of {listed(columns)}. Keep one row per patient.{also}"
        )
