"""From settings to a table's labelled rows, its features, its split and its metrics.

Sealed patients' rows are dropped first.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import ReadOptions
from lobule.cohort.checks import refuse_errors
from lobule.cohort.identifiers import is_patient_header, match_key, one_spelling, read_patient_rows
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.own_split import TEST
from lobule.cohort.patients import read_clinical_rows, text_among_numbers
from lobule.cohort.splits import Fold, Split, split_cohort
from lobule.cohort.train_test import checked_marks
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.evaluation.metrics import kappa
from lobule.evaluation.readers import WEIGHTINGS
from lobule.evaluation.tallies import Metrics
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tables import Table, column_name, is_missing, parse_numbers
from lobule.tabular.features import cuts_classes, unfit_as_feature
from lobule.tasks.classification.scoring import class_counts, classification_scorer
from lobule.training.preparation import warn

# Whose each row of a table is, and those patients' places in the study's split.


class Placed(NamedTuple):
    """A table's patients, and their places in the study's split."""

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
        return Inventory(_own_cohort(table, patients, labels), ReadOptions.of(settings), {}, {}), patients
    inventory = image_inventory(read_manifest(manifest), ReadOptions.of(settings), study_root())
    refuse_errors(image_problems(inventory))
    return inventory, _patients_in(inventory.cohort, table)


def place_rows(table: Table, labels: pd.Series, manifest: Path | None, settings: Settings) -> Placed:
    """Find each row's patient, and give every patient their fold."""
    inventory, patients = identify_rows(table, labels, manifest, settings)
    # The table's test patients are sealed for the whole study, so that no network trains on them either.
    marked = marked_for_testing(table, patients)
    entries = (replace(e, split="test") if e.patient_id in marked else e for e in inventory.cohort.entries)
    inventory = replace(inventory, cohort=replace(inventory.cohort, entries=tuple(entries)))
    split = split_cohort(inventory, settings, study_root())
    sealed = set(patients) - set(split.development)
    return Placed(inventory, split, patients, sealed)


def marked_for_testing(table: Table, patients: pd.Series) -> set[str]:
    """The patients whom the table itself marks as test patients."""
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


SCALES = (("low", "intermediate", "high"), ("none", "partial", "complete"))


def as_scale(names: Sequence[str]) -> list[str] | None:
    """Three or more classes in their order, if they have one. Numbers keep their spacing: 1 is two steps from 3."""
    if len(names) < 3:
        return None
    if all(re.fullmatch(r"0|[1-9]\d?", name) for name in names):
        return list(map(str, range(min(map(int, names)), max(map(int, names)) + 1)))
    spelt = {match_key(name): name for name in names}
    return next(([spelt[key] for key in scale] for scale in SCALES if spelt.keys() == set(scale)), None)


@dataclass(frozen=True)
class TabularScoring:
    """The metrics of a tabular model: a classifier's, and weighted kappas where the classes have an order."""

    classes: Sequence[str]

    @property
    def headline(self) -> tuple[str, ...]:
        kappas = tuple(WEIGHTINGS) if as_scale(self.classes) else ("kappa",)
        return ("auc", *kappas, "f1", "balanced_accuracy", "accuracy", "calibration_error")

    @property
    def scorer(self) -> Scorer:
        plain = classification_scorer(self.classes)

        def pooled(counts: Counts) -> Metrics:
            kappas = {name: kappa(counts["confusion"], power) for name, power in WEIGHTINGS.items()}
            return plain.pooled(counts) | kappas

        return replace(plain, pooled=pooled) if as_scale(self.classes) else plain

    def score(
        self, fold: str, ids: pd.DataFrame, labels: pd.Series, predicted: pd.DataFrame
    ) -> tuple[pd.DataFrame, Tallies]:
        """The rows as users get them, and their tallies. `labels` are positions in the classes."""
        true, scores = labels.to_numpy(), predicted.drop(columns="predicted").to_numpy()
        counts = (
            (
                str(patient),
                class_counts(true[rows], scores[rows].argmax(axis=1), len(self.classes), scores[rows]),
            )
            for patient, rows in ids.groupby("patient_id").indices.items()
        )
        rows = ids.assign(label=[self.classes[index] for index in true]).join(predicted)
        return rows, Tallies.of_fold(fold, counts, self.scorer)


# From settings to a table's labelled rows, its features and its split. Sealed patients' rows are dropped first.

IDS = ("patient_id", "slide_id", "object_id")
MOST_CLASSES = 30
UNLABELLED = "ungradable"


@dataclass(frozen=True)
class TabularData:
    """`ids`, `values` and `labels` share an index, the rows' numbers in the table."""

    inventory: Inventory
    split: Split
    ids: pd.DataFrame
    values: pd.DataFrame
    labels: pd.Series
    """Positions in `classes`."""
    target: str
    classes: list[str]
    unused: dict[str, str]
    """Why each numeric column that is no feature was left out."""
    flow: dict[str, int]
    """How many rows went which way."""

    def rows_of(self, patients: tuple[str, ...]) -> pd.Index:
        return self.ids.index[self.ids["patient_id"].isin(patients)]

    def folds(self) -> list[Fold]:
        return [fold for fold in self.split.folds() if len(self.rows_of(fold.held_out))]


def prepare_table(path: Path, manifest: Path | None, settings: Settings) -> TabularData:
    """Read a table, split its patients, and choose its features. `manifest` lists the slides that were measured."""
    table = read_rows(path)
    target, labels = target_labels(table, settings)
    inventory, split, patients, sealed = place_rows(table, labels, manifest, settings)
    is_open = ~patients.isin(sealed)
    labels = labels[is_open].dropna()
    classes, indices = _classes(labels, f"{path}, column {target}", settings)
    # Every label helps to tell a column that gives the target away, even those that `classes` leaves out.
    values, unused = _features(replace(table, frame=table.frame.loc[labels.index]), target, labels, settings)
    # An analysis gives such a row to a patient whom it couldn't measure.
    empty = values.loc[indices.index].isna().all(axis=1)
    indices = indices[~empty]
    ids = table.frame.loc[indices.index, [name for name in IDS if name in table.frame]]
    flow = {
        "in the table": len(table.frame),
        "of sealed patients": int((~is_open).sum()),
        f"without a {target}": int(is_open.sum()) - len(labels),
        "of an ignored class": len(labels) - len(empty),
        "with no feature": int(empty.sum()),
        "used": len(indices),
    }
    ids = ids.assign(patient_id=patients[indices.index])
    return TabularData(
        inventory, split, ids, values.loc[indices.index], indices, target, classes, unused, flow
    )


def read_rows(path: Path | str) -> Table:
    """A table of features. Whichever of its columns mark training and test rows become the one column `split`."""
    table = read_patient_rows(path)
    marks = checked_marks(table, skip=IDS)
    marking = [name for name in marks.columns if name not in ("split", "fold")]
    headers = {name: header for name, header in table.headers.items() if name not in marking}
    frame = table.frame[list(headers)].assign(split=marks.sides)
    return replace(table, frame=frame, headers={"split": "split", **headers})


def target_labels(table: Table, settings: Settings) -> tuple[str, pd.Series]:
    """From the table or, failing that, from `patients`."""
    if not settings.target:
        raise UserError(f"Give target=COLUMN, the column of {table.path} to predict.")
    source = table
    if settings.patients and column_name(settings.target) not in table.frame:
        source = read_clinical_rows(settings.patients, settings.patient_column)
    try:
        target = source.column(settings.target)
    except UserError as error:
        raise UserError(f"target: {error}") from error
    # pandas writes level 2 as 2.0 in a column that has a gap.
    cells = one_spelling(source.frame[target].str.replace(r"^(-?[0-9]+)[.,]0+$", r"\1", regex=True))
    cells = cells.mask(is_missing(cells) | (cells.str.lower() == UNLABELLED))
    if source is table:
        return target, cells
    by_patient = cells.groupby(source.identifiers("patient_id").map(match_key))
    if torn := list(by_patient.nunique().loc[lambda kinds: kinds > 1].index):
        raise UserError(f"{source.path}: patient {listed(torn)} has several values of {target}. Keep one.")
    return target, table.frame["patient_id"].map(match_key).map(by_patient.first()).astype("str")


def _classes(labels: pd.Series, where: str, settings: Settings) -> tuple[list[str], pd.Series]:
    found = labels.unique().tolist()
    if settings.classes is None and len(found) > MOST_CLASSES:
        raise UserError(
            f"{where} has {len(found)} values; the limit is {MOST_CLASSES}. Choose a `target` of classes."
        )
    class_map = ClassMap.build(settings.classes, found)
    indices = pd.Series(class_map.indices(labels, where), labels.index)
    names = indices.map(dict(enumerate(class_map.names, 1))).dropna()
    if names.nunique() < 2:
        raise UserError(
            f"{where}: outside the test set there is {listed(names.unique()) or 'no label'}, and a classifier needs "
            "two classes. Check `target` and `classes`."
        )
    classes = as_scale(class_map.names) or list(class_map.names)
    return classes, names.map(classes.index).astype(int)


def _features(
    table: Table, target: str, labels: pd.Series, settings: Settings
) -> tuple[pd.DataFrame, dict[str, str]]:
    if settings.features:
        names = list(dict.fromkeys(map(table.column, settings.features)))
        if target in names:
            raise UserError(f"features: {target} is the target. Take it out.")
    else:
        others = [name for name in table.frame if name not in (target, *IDS) and not is_patient_header(name)]
        names = [name for name in others if _mostly_numbers(table, name)]
    columns = {name: parse_numbers(table.frame, name)[0] for name in names}
    reasons = {name: unfit_as_feature(name, values, target, labels) for name, values in columns.items()}
    unused = {} if settings.features else {name: reason for name, reason in reasons.items() if reason}
    if unused:
        say(
            f"Not used {listed(f'{name} ({reason})' for name, reason in unused.items())}. `features` overrules this."
        )
    values = pd.DataFrame(
        {name: table.numbers(name) for name in names if name not in unused}, table.frame.index
    )
    if values.columns.empty:
        raise UserError(f"{table.path} has no column of numbers to learn from. Name some as features=[...].")
    if telling := [name for name in values if cuts_classes(values[name].to_numpy(), labels)]:
        warn(
            [
                f"{listed(telling, 5)} alone gives {target} exactly. If {target} was made from it, that is a leak."
            ]
        )
    return values, unused


def _mostly_numbers(table: Table, name: str) -> bool:
    """One mistyped cell must be reported, not cost the model a feature. Codes such as 007 are not numbers."""
    return table.is_numeric(name) or not text_among_numbers(table.frame[name]).empty
