"""From settings to the rows that an outcome is learnt from, with their truth, features and split.

A row is one of a table's or, for a model of bags, a patient. Sealed patients' rows are dropped before their features
are read.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import ReadOptions
from lobule.cohort.checks import refuse_errors
from lobule.cohort.identifiers import ROW_NUMBERS, match_key, one_spelling, read_patient_rows
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.own_split import TEST
from lobule.cohort.patients import read_clinical_rows
from lobule.cohort.splits import Fold, Split, split_cohort
from lobule.cohort.train_test import checked_marks
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.evaluation.survival import default_horizon
from lobule.report.sections import Step, patient_flow
from lobule.settings import PredictSettings, Settings
from lobule.study import study_root
from lobule.tables import Table, is_missing
from lobule.tasks.outcome.targets import (
    ClassTarget,
    NumberTarget,
    Target,
    TimeTarget,
    as_scale,
    outcome_strata,
)
from lobule.training.outcome_columns import IDS, Columns, Features, Truth, choose_features, read_truth

MOST_CLASSES = 30


@dataclass(frozen=True)
class TabularData:
    """The rows outside the test set that have an outcome.

    Attributes:
        rows: Their ids and their truth. It has the index of `features.values`.
        flow: From the whole cohort to these rows.
    """

    inventory: Inventory
    split: Split
    target: Target
    rows: pd.DataFrame
    features: Features
    flow: list[Step]

    def rows_of(self, patients: Iterable[str]) -> pd.DataFrame:
        return self.rows[self.rows["patient_id"].isin(list(patients))]

    def folds(self) -> list[Fold]:
        return [fold for fold in self.split.folds() if len(self.rows_of(fold.held_out))]


def prepare_table(
    path: Path | None, manifest: Path | None, settings: Settings, is_class: bool | None, of_bags: bool = False
) -> TabularData:
    """Read the outcome, split the patients so that folds balance it, and choose the features.

    Args:
        path: The table of measurements.
        manifest: It lists the slides that were measured, or the bags.
        is_class: As for `read_truth`.
    """
    inventory, columns, patients = open_columns(path, manifest, settings, of_bags, bool(settings.event))
    truth = read_truth(columns, settings, is_class)
    source = columns.find(truth.target, "target")[0].path
    # Before the split, which the study keeps.
    _refuse_empty(truth, source)
    split = _split(inventory, columns, patients, outcome_strata(truth.rows), settings)
    is_open = patients.isin(split.development)
    truth = truth._replace(rows=truth.rows[is_open[truth.rows.index]])
    target, rows = _target(truth, source, settings)
    # Every label helps to tell a column that gives the target away, even those that `classes` leaves out.
    features = choose_features(columns.only(truth.rows.index), truth, settings)
    if features.values.columns.empty and not of_bags:
        raise UserError(f"{path} has no column of numbers to learn from. Name some as features=[...].")
    usable = has_inputs(inventory, patients[rows.index], features.values, of_bags)
    left_out = {
        "Sealed for testing": patients.index[~is_open],
        f"Without a value of {target.name}": patients.index.difference(truth.rows.index),
        "Of an ignored class": truth.rows.index.difference(rows.index),
        "With no bag" if of_bags else "With no feature": rows.index[~usable],
    }
    flow = row_flow(inventory.cohort, patients, left_out, of_bags)
    rows = with_ids(rows[usable], columns, patients)
    return TabularData(
        inventory, split, target, rows, features._replace(values=features.values.loc[rows.index]), flow
    )


def open_columns(
    path: Path | None,
    manifest: Path | None,
    settings: Settings | PredictSettings,
    of_bags: bool,
    of_times: bool,
) -> tuple[Inventory, Columns, pd.Series]:
    """The cohort, the rows with their tables, and each row's patient as the cohort spells them."""
    table = read_rows(path, number_rows=of_times and not manifest) if path else None
    reading = ReadOptions.of(settings) if isinstance(settings, Settings) else ReadOptions()
    clinical = [read_clinical_rows(settings.patients, settings.patient_column)] if settings.patients else []
    if table and table.headers["patient_id"] == ROW_NUMBERS:
        say(f"{path} has no column of ids, so each row is taken as a patient.")
    if table and not manifest:
        patients = one_spelling(table.identifiers("patient_id"))
        inventory = Inventory(_own_cohort(table, patients), reading, {}, {})
        return inventory, Columns(table, clinical, table), patients
    inventory = image_inventory(read_manifest(str(manifest)), reading, study_root())
    refuse_errors(image_problems(inventory))
    if table and not of_bags:
        return inventory, Columns(table, clinical, table), _patients_in(inventory.cohort, table)
    if not inventory.bags:
        raise UserError(
            f"{manifest} has no column `embeddings`. Run `lobule embed cohort={manifest}`, and give the cohort.csv "
            "that it writes."
        )
    patients = pd.Series(list(inventory.cohort.patients), name="patient_id")
    rows = Table(Path(str(manifest)), patients.to_frame(), {"patient_id": "patient_id"})
    tables = [*clinical, *([table] if table else []), read_patient_rows(str(manifest))]
    return inventory, Columns(rows, tables, table), patients


def has_inputs(inventory: Inventory, patients: pd.Series, values: pd.DataFrame, of_bags: bool) -> pd.Series:
    """Which rows have a bag or, in a table, a feature. An analysis leaves blank a patient whom it couldn't measure."""
    if of_bags:
        return patients.isin({entry.patient_id for entry in inventory.cohort.entries if entry.embeddings})
    return values.loc[patients.index].notna().any(axis="columns")


def row_flow(
    cohort: Cohort, patients: pd.Series, left_out: Mapping[str, pd.Index], of_bags: bool
) -> list[Step]:
    """The flow of patients, with their slides or their rows of a table. `left_out` has the rows for each reason."""
    entries = {
        row: cohort.patients[patient] if of_bags else [Entry(patient, str(row), cohort.path)]
        for row, patient in patients.items()
    }
    gone = {reason: [entry for row in rows for entry in entries[row]] for reason, rows in left_out.items()}
    return patient_flow(Cohort(cohort.path, tuple(chain(*entries.values()))), gone)


def with_ids(rows: pd.DataFrame, columns: Columns, patients: pd.Series) -> pd.DataFrame:
    """The rows' truth, after the ids that their table has."""
    table = columns.rows.frame.assign(patient_id=patients)
    return table.loc[rows.index, [name for name in IDS if name in table]].join(rows)


def named_classes(labels: pd.Series, class_map: ClassMap, where: str) -> pd.DataFrame:
    """The rows whose label is one of the classes, with that class as their `label`."""
    indices = pd.Series(class_map.indices(labels, where), labels.index)
    return indices.map(dict(enumerate(class_map.names, 1))).dropna().to_frame("label")


def _refuse_empty(truth: Truth, source: Path) -> None:
    if truth.rows.empty:
        raise UserError(
            f"{source}, column {truth.target}: no patient outside the test set has a value. "
            "Check `target`, and that the patients' ids are spelt as in the cohort."
        )


def _target(truth: Truth, source: Path, settings: Settings) -> tuple[Target, pd.DataFrame]:
    """What is predicted, and the rows without those of ignored classes."""
    _refuse_empty(truth, source)
    where, rows = f"{source}, column {truth.target}", truth.rows
    if truth.event:
        horizon = settings.horizon or default_horizon(rows["time"], truth.target)
        return TimeTarget(truth.target, truth.event, horizon), rows
    if "value" in rows:
        return NumberTarget(truth.target), rows
    found = rows["label"].unique().tolist()
    if settings.classes is None and len(found) > MOST_CLASSES:
        raise UserError(
            f"{where} has {len(found)} values; the limit is {MOST_CLASSES}. Choose a `target` of classes."
        )
    class_map = ClassMap.build(settings.classes, found)
    rows = named_classes(rows["label"], class_map, where)
    if rows["label"].nunique() < 2:
        raise UserError(
            f"{where}: outside the test set there is {listed(rows['label'].unique()) or 'no label'}, and a classifier "
            "needs two classes. Check `target` and `classes`."
        )
    return ClassTarget(truth.target, as_scale(class_map.names) or list(class_map.names)), rows


def read_rows(path: Path | str, number_rows: bool = False) -> Table:
    """A table of features. Whichever of its columns mark training and test rows become the one column `split`."""
    table = read_patient_rows(path, number_rows=number_rows)
    marks = checked_marks(table, skip=IDS)
    marking = [name for name in marks.columns if name not in ("split", "fold")]
    headers = {name: header for name, header in table.headers.items() if name not in marking}
    frame = table.frame[list(headers)].assign(split=marks.sides)
    return replace(table, frame=frame, headers={"split": "split", **headers})


# Whose each row is, and those patients' places in the study's split.


def _split(
    inventory: Inventory, columns: Columns, patients: pd.Series, strata: pd.Series, settings: Settings
) -> Split:
    # The table's test patients are sealed for the whole study, so that no network trains on them either.
    marked = marked_for_testing(columns, inventory.cohort.patients)
    outcomes = strata.groupby(patients).agg(lambda own: "\n".join(sorted(set(own)))).to_dict()
    entries = tuple(
        replace(e, split="test" if e.patient_id in marked else e.split, label=outcomes.get(e.patient_id))
        for e in inventory.cohort.entries
    )
    return split_cohort(
        replace(inventory, cohort=replace(inventory.cohort, entries=entries)), settings, study_root()
    )


def marked_for_testing(columns: Columns, patients: Iterable[str]) -> set[str]:
    """Those of these patients whom the table of measurements marks as test patients."""
    table = columns.measurements
    marked = set(table.frame["patient_id"][_sides(table) == TEST].map(match_key)) if table else ()
    return {patient for patient in patients if match_key(patient) in marked}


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


def _own_cohort(table: Table, patients: pd.Series) -> Cohort:
    """The table as a manifest without images. Its ledger is then known by the table's path."""
    columns = table.frame.reindex(columns=["site", "fold", "synthetic"], fill_value="")
    rows = columns.assign(patient=patients, side=_sides(table)).drop_duplicates()
    entries = (
        Entry(
            cells["patient"],
            f"row {row}",
            table.path,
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
