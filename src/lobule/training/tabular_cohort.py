"""Whose each row of a table is, and those patients' places in the study's split."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lobule.cohort.cases import Reading
from lobule.cohort.checks import refuse_errors
from lobule.cohort.identifiers import match_key, one_spelling
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.own_split import TEST
from lobule.cohort.splits import Split, split_cohort
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tables import Table, is_missing


class Placed(NamedTuple):
    inventory: Inventory
    split: Split
    patients: pd.Series
    """Of each row, as the split spells them."""
    sealed: set[str]


def identify_rows(
    table: Table, labels: pd.Series, manifest: Path | None, settings: Settings
) -> tuple[Inventory, pd.Series]:
    """The cohort, and each row's patient as it spells them."""
    if not manifest:
        patients = one_spelling(table.identifiers("patient_id"))
        return Inventory(_own_cohort(table, patients, labels), Reading.of(settings), {}, {}), patients
    inventory = image_inventory(read_manifest(manifest), Reading.of(settings), study_root())
    refuse_errors(image_problems(inventory))
    return inventory, _patients_in(inventory.cohort, table)


def place_rows(table: Table, labels: pd.Series, manifest: Path | None, settings: Settings) -> Placed:
    inventory, patients = identify_rows(table, labels, manifest, settings)
    # The table's test patients are sealed for the whole study, so that no network trains on them either.
    marked = marked_for_testing(table, patients)
    entries = (replace(e, split=TEST) if e.patient_id in marked else e for e in inventory.cohort.entries)
    inventory = replace(inventory, cohort=replace(inventory.cohort, entries=tuple(entries)))
    split = split_cohort(inventory, settings, study_root())
    sealed = set(patients) - set(split.development)
    return Placed(inventory, split, patients, sealed)


def marked_for_testing(table: Table, patients: pd.Series) -> set[str]:
    return set(patients[_sides(table)[patients.index] == TEST])


def _patients_in(cohort: Cohort, table: Table) -> pd.Series:
    patients = table.identifiers("patient_id").map(match_key)
    patients = patients.map({match_key(name): name for name in cohort.patients})
    if len(unknown := table.frame["patient_id"][patients.isna()]):
        raise UserError(
            f"{table.path}, row {listed(unknown.index, 5)}: patient {listed(unknown.unique(), 5)} is not in "
            f"{cohort.path}, so has no fold. Correct the id, or give the manifest that the table was measured on."
        )
    if "slide_id" in table.frame:
        owners = {match_key(entry.slide_id): entry.patient_id for entry in cohort.entries}
        theirs = table.frame["slide_id"].map(match_key).map(owners)
        if len(wrong := theirs[theirs.notna() & (theirs != patients)]):
            raise UserError(
                f"{table.path}, row {listed(wrong.index, 5)}: {cohort.path} gives this slide to patient "
                f"{wrong.iloc[0]}, not {patients[wrong.index[0]]}. Correct one of the two."
            )
    return patients


def _own_cohort(table: Table, patients: pd.Series, labels: pd.Series) -> Cohort:
    """The table as a manifest without images. Its ledger is then known by the table's path."""
    columns = table.frame.reindex(columns=["site", "fold", "synthetic"], fill_value="")
    rows = columns.assign(patient=patients, label=labels.fillna(""), side=_sides(table)).drop_duplicates()
    entries = (
        Entry(
            cells["patient"],
            f"row {row}",
            table.path,
            label=cells["label"] or None,
            site=cells["site"] or None,
            split=cells["side"] or None,
            extra={name: cells[name] for name in ("fold", "synthetic") if cells[name]},
            row=row,
        )
        for row, cells in zip(rows.index, rows.to_dict("records"), strict=True)
    )
    return Cohort(table.path.absolute(), tuple(entries))


def _sides(table: Table) -> pd.Series:
    """A patient with one test row is a test patient."""
    cells = table.frame.reindex(columns=["split"], fill_value="")["split"]
    sides = cells.mask(is_missing(cells), "").map(match_key)
    if len(wrong := cells[~sides.isin(["", "train", TEST])]):
        raise UserError(
            f"{table.path}, row {listed(wrong.index, 5)}: split is {wrong.iloc[0]}. Write train or test, or nothing."
        )
    patients = table.frame["patient_id"].map(match_key)
    return sides.mask(patients.isin(patients[sides == TEST]), TEST)
