"""One measurement, with the patient and the group of each row."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from lobule.errors import UserError, listed


def group_names(cells: pd.Series) -> list:
    """The groups that occur: a categorical column's in its order, else sorted with 2 before 10."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return list(cells.cat.remove_unused_categories().cat.categories)
    found = [name for name in cells.dropna().unique() if name != ""]
    if pd.api.types.is_numeric_dtype(cells):
        return sorted(found)
    # Not `reading_order`, which ignores spaces: the first group is the reference, and sets each effect's sign.
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), str(name).casefold()))


def refuse_mixed_patients(table: pd.DataFrame, group: str, patient: str, source: str = "group") -> None:
    grouped = table[table[group].isin(group_names(table[group]))]
    counts = grouped.groupby(patient)[group].nunique()
    if mixed := list(counts.index[counts > 1]):
        names = group_names(grouped.loc[grouped[patient] == mixed[0], group])
        raise UserError(
            f"{source}: patient {listed(mixed)} is in more than one group of '{group}' ({listed(names)}), and "
            "the tests need independent groups. Give each patient one group, or compare within patients "
            "with analysis=groups paired=true."
        )


@dataclass(frozen=True)
class Sample:
    """Rows that have a value and a group. Patients and groups are numbered from 0."""

    values: np.ndarray
    patient_of_row: np.ndarray
    group_of_row: np.ndarray
    names: list

    @classmethod
    def of(cls, table: pd.DataFrame, value: str, group: str, patient: str) -> "Sample":
        names = group_names(table[group])
        groups = pd.Index(names, dtype=object).get_indexer(table[group].astype(object))
        values = table[value].to_numpy(float, na_value=np.nan)
        patients = pd.factorize(table[patient], sort=True)[0]
        kept = np.flatnonzero((groups >= 0) & (patients >= 0) & np.isfinite(values))
        # Sorted, so that neither sums nor random draws depend on the order of the table's rows.
        kept = kept[np.lexsort((values[kept], patients[kept]))]
        return cls(values[kept], pd.factorize(patients[kept])[0], groups[kept], names)

    @cached_property
    def rows_of_patient(self) -> np.ndarray:
        return np.bincount(self.patient_of_row)

    @cached_property
    def first_rows(self) -> np.ndarray:
        return np.cumsum(self.rows_of_patient) - self.rows_of_patient

    @cached_property
    def means(self) -> np.ndarray:
        # Summing can leave two equal means a last bit apart, which would break their tie.
        means = np.bincount(self.patient_of_row, self.values) / self.rows_of_patient
        fraction, exponent = np.frexp(means)
        return np.ldexp(fraction.round(13), exponent)

    @property
    def group_of_patient(self) -> np.ndarray:
        return self.group_of_row[self.first_rows]

    def rows_by_group(self) -> list[np.ndarray]:
        return [self.values[self.group_of_row == index] for index in range(len(self.names))]

    def by_group(self, per_patient: np.ndarray) -> list[np.ndarray]:
        return [per_patient[self.group_of_patient == index] for index in range(len(self.names))]
