"""From settings to a table's labelled rows, its features and its split. Sealed patients' rows are dropped first."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.identifiers import match_key, one_spelling
from lobule.cohort.inventory import Inventory
from lobule.cohort.patient_column import is_patient_header, read_patient_rows
from lobule.cohort.patients import read_clinical_rows, text_among_numbers
from lobule.cohort.splits import Fold, Split
from lobule.cohort.train_test import checked_marks
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.tables import Table, column_name, is_missing, parse_numbers
from lobule.tabular.features import cuts_classes, unfit_as_feature
from lobule.training.preparation import warn
from lobule.training.tabular_cohort import place_rows
from lobule.training.tabular_scoring import as_scale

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
