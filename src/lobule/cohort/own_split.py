"""The split that the user made: their folds, and the test patients that they marked outside the manifest."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import pandas as pd

from lobule.cohort.identifiers import PATIENT, match_key, read_patient_rows
from lobule.cohort.manifest import Cohort
from lobule.cohort.manifest.entries import Side
from lobule.cohort.patients import read_clinical_rows
from lobule.cohort.train_test import checked_marks, has_folds, names_sides, role_of, roles_mentioned
from lobule.errors import UserError, listed
from lobule.tables import Table, is_missing, is_nameless

TEST = "test"


def with_marked_sides(
    cohort: Cohort, splits: str | None, patients: str | None, patient_column: str | None = None
) -> Cohort:
    """The cohort, with the train and test marks of its `splits` and `patients` tables as its own `split`."""
    if patients:
        cohort = _with_sides(cohort, read_clinical_rows(patients, patient_column))
    if splits:
        cohort = _with_sides(cohort, _read_splits(splits), reads_folds=True)
    return cohort


def own_split(cohort: Cohort, path: str | None) -> list[dict[str, str]]:
    """The folds that the user assigned: for each repeat, every patient's fold. Empty if they assigned none.

    Args:
        path: The `splits` table. Without one, the manifest's column `fold` is read.
    """
    if path:
        table = _read_splits(path)
        marked = _with_sides(cohort, table, reads_folds=True)
        if not has_folds(table):
            # With no folds to return, the marks can only reach the split through the cohort.
            if marked != cohort or not checked_marks(table).columns:
                raise UserError(
                    f"{path} assigns no folds. Add a column fold, in which the fold test seals a patient; or mark "
                    "the test patients in a column split of the manifest."
                )
            return own_split(cohort, None)
        cohort, frame = marked, table.frame
        repeats = frame["repeat"] if "repeat" in frame else [""] * len(frame)
        rows = list(zip(frame.index, frame[PATIENT], frame["fold"], repeats, strict=True))
    else:
        rows = [(e.row, e.patient_id, str(e.extra.get("fold", "")), "") for e in cohort.entries]
    cells = pd.Series([fold for _, _, fold, _ in rows], dtype="str")
    blank = is_missing(cells) | is_nameless(cells)
    rows = [row for row, is_blank in zip(rows, blank, strict=True) if not is_blank]
    names = {fold for _, _, fold, _ in rows}
    if not names or names_sides(names):
        return []
    source = path or cohort.path
    _refuse_unclear_folds(source, names)
    patients = {match_key(patient): patient for patient in cohort.patients}
    sealed = {entry.patient_id: TEST for entry in cohort.entries if entry.split == TEST}
    by_repeat: dict[str, dict[str, str]] = defaultdict(dict)
    for row, name, text, repeat in rows:
        # A column of numbers with gaps is often saved as 1.0, 2.0.
        fold = TEST if role_of(text) == TEST else re.sub(r"^(\d+)[.,]0+$", r"\1", match_key(text))
        patient = patients.get(match_key(name))
        if patient and by_repeat[repeat].setdefault(patient, fold) != fold:
            raise UserError(
                f"{source}, row {row}: patient {patient} is in fold {fold} and also in fold "
                f"{by_repeat[repeat][patient]}. Give all of a patient's rows one fold."
            )
    assignments = [sealed | by_repeat[repeat] for repeat in in_order(by_repeat) or [""]]
    for assigned in assignments:
        if missing := sorted(cohort.patients.keys() - assigned.keys()):
            raise UserError(
                f"{source}: no fold is given for patient {listed(missing)}. Give every patient one."
            )
        if torn := [p for p in assigned if (assigned[p] == TEST) != (assignments[0][p] == TEST)]:
            raise UserError(
                f"{source}: patient {listed(torn)} is a test patient in only some repeats. Use all or none."
            )
        if both := [patient for patient in sealed if assigned[patient] != TEST]:
            raise UserError(
                f"{source}: patient {listed(both)} has split=test or a like mark, and also fold {assigned[both[0]]}. "
                "Leave a test patient's fold empty, or write test as their fold."
            )
    return assignments


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names of folds or repeats, with 2 before 10."""
    return sorted(names, key=lambda name: (name.zfill(9), name))


def _read_splits(path: str) -> Table:
    return read_patient_rows(path, row_per_patient=True)


def _refuse_unclear_folds(source: Path | str, names: set[str]) -> None:
    """Among numbered folds, one called `external` or `validation` may be meant as the test set."""
    numbered = {name for name in names if name[-1].isdigit()}
    unclear = [
        name
        for name in names - numbered
        if role_of(name) != TEST and {role_of(name, weak=True), *roles_mentioned(name)} & {TEST, "validation"}
    ]
    if numbered and unclear:
        raise UserError(
            f"{source}: the fold {listed(sorted(unclear))} may be a test set. Write test if its patients are to be "
            "held out, or give it a number like the other folds."
        )


def _with_sides(cohort: Cohort, table: Table, reads_folds: bool = False) -> Cohort:
    sides = checked_marks(table, reads_folds=reads_folds).sides
    sides = sides[sides != ""]
    if sides.empty:
        return cohort
    patients = {match_key(patient): patient for patient in cohort.patients}
    said = {entry.patient_id: entry.split for entry in cohort.entries if entry.split}
    where = dict.fromkeys(said, str(cohort.path))
    strangers = []
    for row, name in table.identifiers(PATIENT, rows=sides.index).items():
        if (patient := patients.get(match_key(name))) is None:
            strangers += [name] if sides[row] == TEST else []
        elif said.setdefault(patient, cast(Side, sides[row])) != sides[row]:
            raise UserError(
                f"{table.path}, row {row}: patient {patient} is marked {sides[row]} here, but {said[patient]} in "
                f"{where[patient]}. Choose one side."
            )
        else:
            where.setdefault(patient, f"row {row}")
    # A test patient whose id is spelt otherwise here (7 for 007) would be taken for an unmarked one.
    listed_here = set(map(match_key, table.frame[PATIENT]))
    unmarked = [
        patient for key, patient in patients.items() if key not in listed_here and patient not in said
    ]
    if strangers and unmarked:
        raise UserError(
            f"{table.path} marks the test patient {listed(dict.fromkeys(strangers), 5)}, who is not in "
            f"{cohort.path}, and has no row for {listed(unmarked, 5)}. Spell the ids alike, or add those rows."
        )
    return Cohort(cohort.path, tuple(replace(e, split=said.get(e.patient_id)) for e in cohort.entries))
