"""Reading the values, groups, strata and covariates that a user names, from their table or the clinical one."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.groups import Design
from lobule.analyses.statistics import group_names
from lobule.analyses.statistics.confounding import Batches
from lobule.cohort.identifiers import match_key
from lobule.cohort.patients import text_among_numbers, typed_column
from lobule.errors import UserError, listed
from lobule.tables import Table, column_name

PATIENT = "patient_id"
BATCH_COLUMNS = ("site", "scanner", "centre", "center", "hospital", "institution", "lab", "batch")
MOST_LEVELS, MOST_RESAMPLES = 20, 10_000


@dataclass(frozen=True)
class Columns:
    """Looks up columns by name, first in `table` and then in the clinical table.

    Every column is returned with a cell per row of `table`, under the name that its own file gives it. In each
    method, `spelling` is the name as the user typed it, and `setting` is the setting that error messages name.
    """

    table: Table
    patients: pd.Series
    clinical: pd.DataFrame | None

    def typed(self, spelling: str, setting: str) -> pd.Series:
        """A column as floats if it holds only numbers, and otherwise as text. Missing cells are NaN."""
        wanted, headers = column_name(spelling), self.table.headers
        if self._in_table(wanted):
            name = self.table.column(spelling)
            return typed_column(self.table, name).rename(headers[name])
        if self.clinical is not None and wanted in self.clinical:
            return self.patients.map(match_key).map(self.clinical[wanted].rename(match_key)).rename(wanted)
        known = [*headers.values(), *([] if self.clinical is None else self.clinical.columns)]
        advice = "; or give a clinical table that has it as patients=FILE" if self.clinical is None else ""
        raise UserError(
            f"{setting}: {self.table.path} has no column '{spelling}'. Choose from: {listed(known, 30)}{advice}."
        )

    def numbers(self, spelling: str, setting: str) -> pd.Series:
        """A column that must hold numbers."""
        cells = self.typed(spelling, setting)
        if self._in_table(column_name(spelling)):
            return pd.Series(self.table.numbers(spelling), cells.index, name=cells.name)
        self._refuse_text_among_numbers(cells, setting)
        if not pd.api.types.is_numeric_dtype(cells):
            raise UserError(
                f"{setting}: '{spelling}' of the clinical table holds text. Choose a column of numbers."
            )
        return cells

    def levels(self, spelling: str, setting: str) -> pd.Series:
        """A column of a few categories, as text."""
        cells = _as_text(self.typed(spelling, setting))
        if cells.nunique() > MOST_LEVELS:
            raise UserError(
                f"{setting}: '{cells.name}' has {cells.nunique()} values ({listed(cells.dropna().unique(), 5)}"
                f"), and the limit is {MOST_LEVELS}. Choose a column of categories."
            )
        return cells

    def covariate(self, spelling: str) -> pd.Series:
        """A column of numbers or of categories."""
        cells = self.typed(spelling, "covariates")
        if pd.api.types.is_numeric_dtype(cells):
            return cells
        self._refuse_text_among_numbers(cells, "covariates")
        return self.levels(spelling, "covariates")

    def covariates(self, spellings: Sequence[str]) -> pd.DataFrame:
        """Several covariates, with a row per patient."""
        return per_patient([self.covariate(name) for name in spellings], self.patients)

    def batches(self) -> Batches:
        """Every column whose name suggests a site, a scanner or another batch, with a row per patient."""
        clinical = [] if self.clinical is None else list(self.clinical.columns)
        cells = [
            _as_text(self.typed(name, name))
            for name in dict.fromkeys([*self.table.headers, *clinical])
            if name.removesuffix("_id").removesuffix("_name").removesuffix("_model").split("_")[-1]
            in BATCH_COLUMNS
        ]
        return Batches(per_patient(cells, self.patients))

    def _refuse_text_among_numbers(self, cells: pd.Series, setting: str) -> None:
        """One "45 y" or ">90" among the ages must not turn every age into a category."""
        if len(words := text_among_numbers(cells)):
            raise UserError(
                f"{setting}: '{cells.name}' mixes numbers with {listed(map(repr, words.unique()), 5)} (patient "
                f"{listed(self.patients[words.index].unique(), 5)}). Write numbers or blanks, or words throughout."
            )

    def _in_table(self, name: str) -> bool:
        return name in (*self.table.headers, *map(column_name, self.table.headers.values()))


@dataclass(frozen=True)
class Grouping:
    """The group of each row of a table, and each patient's strata, covariates and batches."""

    patients: pd.Series
    groups: pd.Series
    strata: pd.DataFrame
    covariates: pd.DataFrame
    batches: Batches
    excluded: list[Excluded]

    @property
    def names(self) -> list[str]:
        return group_names(self.groups)

    @property
    def by_patient(self) -> pd.Series:
        """Each patient's group."""
        return self.groups.groupby(self.patients).first()


def read_grouping(columns: Columns, slides: pd.Series, group: str, design: Design) -> Grouping:
    """Read the groups, strata and covariates, and list the rows and patients that lack them.

    Args:
        columns: The tables to read from.
        slides: A name for each row, to use when it is listed as left out.
        group: The column of groups.
        design: The settings of the comparison.
    """
    if not 1 <= design.resamples <= MOST_RESAMPLES or design.seed < 0:
        raise UserError(f"Give resamples from 1 to {MOST_RESAMPLES:,}, and a seed of 0 or more.")
    given = columns.levels(group, "group")
    found = {match_key(name): name for name in group_names(given)}
    if unknown := [name for name in design.order if match_key(name) not in found]:
        raise UserError(
            f"order: nobody is in the group {listed(unknown)}. Choose from: {listed(found.values())}."
        )
    names = [found[key] for key in dict.fromkeys(map(match_key, design.order or list(found)))]
    groups = given.where(given.isin(names)).astype(pd.CategoricalDtype(names))
    excluded = [
        Excluded(
            columns.patients[row],
            slides[row],
            f"not compared: no {given.name}" if pd.isna(name) else f"not compared: {name} is not in `order`",
        )
        for row, name in given[groups.isna()].items()
    ]
    patients = columns.patients[groups.notna()]
    strata = per_patient([columns.levels(name, "strata") for name in design.strata], patients)
    covariates = per_patient([columns.covariate(name) for name in design.covariates], patients)
    for traits, use in ((strata, "the strata"), (covariates, "the logistic model")):
        excluded += [
            Excluded(patient, "", f"left out of {use} alone: no {name}")
            for name in traits
            for patient in traits.index[traits[name].isna()]
        ]
    return Grouping(columns.patients, groups, strata, covariates, columns.batches(), excluded)


def _as_text(cells: pd.Series) -> pd.Series:
    return cells.map(
        lambda cell: cell if isinstance(cell, str) else f"{cell:.15g}", na_action="ignore"
    ).astype("str")


def per_patient(traits: list[pd.Series], patients: pd.Series) -> pd.DataFrame:
    """Reduce columns to a row per patient. Numbers are averaged, and differing categories become "A + B"."""
    table = pd.DataFrame(index=pd.Index(sorted(patients.unique()), name=PATIENT))
    for cells in traits:
        by_patient = cells.dropna().groupby(patients)
        numeric = pd.api.types.is_numeric_dtype(cells)
        table[cells.name] = (
            by_patient.mean() if numeric else by_patient.agg(lambda own: " + ".join(sorted(set(own))))
        )
    return table
