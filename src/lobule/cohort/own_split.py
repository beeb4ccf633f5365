"""Folds that the user assigned, in a table of their own or in the manifest's `fold` column."""

import re
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Cohort
from lobule.errors import UserError, listed
from lobule.tables import is_missing, is_nameless, read_table

TEST = "test"


def own_split(cohort: Cohort, path: str | None) -> list[dict[str, str]]:
    """Every patient's fold for each repeat, or nothing if the user assigned none."""
    if path:
        frame = read_table(path, required=("patient_id", "fold"), aliases={"patient_id": ("patient",)}).frame
        repeats = frame["repeat"] if "repeat" in frame else [""] * len(frame)
        rows = list(zip(frame.index, frame["patient_id"], frame["fold"], repeats, strict=True))
    else:
        rows = [(e.row, e.patient_id, str(e.extra.get("fold", "")), "") for e in cohort.entries]
    cells = pd.Series([fold for _, _, fold, _ in rows], dtype="str")
    blank = is_missing(cells) | is_nameless(cells)
    rows = [row for row, is_blank in zip(rows, blank, strict=True) if not is_blank]
    if not (rows or path):
        return []
    source = path or cohort.path
    patients = {match_key(patient): patient for patient in cohort.patients}
    sealed = {entry.patient_id: TEST for entry in cohort.entries if entry.split == TEST}
    by_repeat: dict[str, dict[str, str]] = defaultdict(dict)
    for row, name, text, repeat in rows:
        # A column of numbers with gaps is often saved as 1.0, 2.0.
        fold = re.sub(r"^(\d+)[.,]0+$", r"\1", match_key(text))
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
    return assignments


def in_order(names: Iterable[str]) -> list[str]:
    """Names of folds or repeats, with 2 before 10."""
    return sorted(names, key=lambda name: (name.zfill(9), name))
