"""Several readers' labels for the same slides or objects."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import (
    find_patient_column,
    is_patient_header,
    match_key,
    one_spelling,
    with_patient_column,
)
from lobule.cohort.train_test import find_marks
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.tables import Table, column_name, is_missing, read_table
from lobule.tables.cells import SPREADSHEET_ERROR

_COLUMNS = {
    "slide_id": ("slide", "image", "image_id"),
    "object_id": ("object", "lesion_id", "lesion", "roi_id", "roi", "lobule_id", "tdlu_id"),
    "reader": ("reader_id", "rater", "observer", "annotator", "pathologist"),
}
_LABEL_HEADERS = ("grade", "score", "class", "rating", "level")
_NOT_READERS = r"site|split|fold|date|x|y|(.*_)?(comments?|notes?|remarks?)(_.*)?"
# Names for what the readers agreed on. Such a column agrees with them by construction, and inflates every kappa.
_CONSENSUS = re.compile(
    r"(.*_)?(consensus|majority|plurality|final|reference|ref|truth|true|gt|gold|goldstandard|groundtruth"
    r"|adjudicated|adjudication|agreed|resolved|reconciled|combined|overall|definitive|panel|votes?|voted"
    r"|mode|modal|median|mean|average|avg)\d*(_.*)?"
    r"|((histologic(al)?|nuclear)_)?(grade|score|class|rating|level|diagnosis)"
)
_PERSON_FIRST = re.compile(r"(dr|prof|(reader|rater|observer|pathologist|annotator|r)_?(\d+|[a-z]))_.*")
_PERSON = re.compile(r"(dr|prof|reader|rater|observer|pathologist|annotator|[rp])(_.*|\d+)")
# A real reader who should have differed from the majority this often does so at least once, 999 times in 1,000.
_EXPECTED_DISSENTS = 7
_MOST_READERS_COMPARED = 50
_READ = ["slide_id", "object_id", "reader"]


def read_readers(path: Path | str, by_row: bool = False) -> pd.DataFrame:
    """Read a readers' table, long or wide, into a row per read.

    The columns are the text `slide_id`, `object_id` ("" for a whole slide), `reader` and `label`, and the `row`.

    Args:
        by_row: Whether the table stands alone, without a manifest. Then it needs no `slide_id`, and each read also
            gets a `patient_id`.
    """
    reads, notes = scan_readers(path, by_row)
    for note in notes:
        say(note)
    return reads


def scan_readers(
    path: Path | str, by_row: bool = False, model: str | None = None
) -> tuple[pd.DataFrame, list[str]]:
    """What `read_readers` returns, and a note on any consensus that was left out.

    The reader called `model` is kept, whatever its name and labels.
    """
    table = _self_contained(path) if by_row else read_table(path, ("slide_id",), _COLUMNS)
    if not by_row:
        _refuse_test_marks(table)
    reads = _from_long(table) if "reader" in table.frame else _from_wide(table)
    reads = reads[~is_missing(reads["label"])]
    if len(failed := reads[reads["label"].str.fullmatch(SPREADSHEET_ERROR, case=False)]):
        raise UserError(
            f"{table.path}, row {listed(failed.index.unique(), 5)}: {failed['label'].iloc[0]} is a formula's error, "
            "not a label. Write the label, or leave the cell blank."
        )
    if reads.empty:
        raise UserError(f"{table.path} holds no labels. Fill in at least one reader's.")
    reads = reads.assign(label=_one_notation(reads["label"]), row=reads.index)
    reads["slide_id"] = table.identifiers("slide_id", rows=reads.index).array
    objects = table.frame.get("object_id")
    reads["object_id"] = _one_notation(objects).loc[reads.index].array if objects is not None else ""
    if by_row:
        reads["patient_id"] = one_spelling(table.identifiers("patient_id", rows=reads.index)).array
    keys = ["patient_id", *_READ] if by_row else _READ
    reads = reads[[*keys, "label", "row"]].reset_index(drop=True)
    reads = reads.assign(**{name: one_spelling(reads[name]) for name in (*_READ, "label")})
    reads = reads.sort_values([*keys, "row"]).drop_duplicates([*keys, "label"])
    people = [name for name in reads["reader"].unique() if match_key(name) != match_key(model or "")]
    agreed = [name for name in people if _is_named_as_consensus(name)]
    if len(agreed) == len(people) == 1:
        agreed = []  # the only labels that there are
    elif agreed and len(agreed) == len(people):
        raise UserError(
            f"{table.path}: {listed(agreed)} are all named like a consensus. Keep one, or name each after its reader."
        )
    reads = reads[~reads["reader"].isin(agreed)]
    _refuse_conflicts(table, reads, keys)
    _refuse_unnamed_consensus(table, reads[reads["reader"].isin(people)], keys)
    note = (
        f"Left out of the readers of {table.path}: {listed(agreed)}. By its name it is their consensus or a "
        "reference, and counting it as a reader would inflate their agreement. If it is one person's own "
        "reading, name it after them, as in Dr A."
    )
    return reads.reset_index(drop=True), [note] if agreed else []


def _refuse_test_marks(table: Table) -> None:
    """Refuse a column that marks test slides. The split never reads this table, so they would be trained on."""
    marks = find_marks(table, skip=[*_COLUMNS, "label"])
    if rows := sorted({*marks.sides.index[marks.sides == "test"], *marks.problems}):
        raise UserError(
            f"{table.path}, row {listed(rows, 5)}: the column {listed(table.headers[name] for name in marks.columns)} "
            "seems to mark a test set, but a readers' table can't seal patients. Mark them as test in a column "
            "split of the manifest, and remove that column here."
        )


def _is_named_as_consensus(reader: str) -> bool:
    name = column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", reader))
    # "Dr Gold" is a person, and "Reader 2 final" is one reader's last word.
    return bool(_CONSENSUS.fullmatch(name)) and not _PERSON_FIRST.fullmatch(name)


def _refuse_unnamed_consensus(table: Table, reads: pd.DataFrame, keys: list[str]) -> None:
    """Refuse a reader who never differs from the others' majority, when the others often do."""
    coded = reads.assign(label=pd.factorize(reads["label"])[0])
    names = [name for name in reads["reader"].unique() if not _PERSON.fullmatch(column_name(name))]
    if not names or not 3 <= reads["reader"].nunique() <= _MOST_READERS_COMPARED:
        return
    wide = coded.pivot(index=keys[:-1], columns="reader", values="label")
    labels, compared, dissents = wide.to_numpy(float), {}, {}
    for position, reader in enumerate(wide):
        own, others = labels[:, position], np.delete(labels, position, axis=1)
        counts = np.isfinite(others).sum(axis=1)
        # A label that over half of them gave is in the middle once they are sorted.
        middle = np.sort(others, axis=1)[np.arange(len(own)), counts // 2]
        has_majority = (others == middle[:, None]).sum(axis=1) > np.maximum(counts / 2, 1)
        cases = has_majority & np.isfinite(own)
        compared[reader], dissents[reader] = cases.sum(), (cases & (own != middle)).sum()
    for name in names:
        rate = sum(dissents.values()) / max(sum(compared.values()) - compared[name], 1)
        if not dissents[name] and rate * compared[name] >= _EXPECTED_DISSENTS:
            raise UserError(
                f"{table.path}: {name} equals the other readers' majority in all {compared[name]} cases that have "
                "one, so it looks like their consensus and would inflate their agreement. Remove it or name it "
                f"consensus. If it is one person's own reading, name it 'Reader {name}'."
            )


def _self_contained(path: Path | str) -> Table:
    """Read a table that stands alone. A missing patient or slide is taken from the other, the object or the row."""
    table = read_table(path, (), _COLUMNS | {"object_id": (*_COLUMNS["object_id"], "id")}, headless=True)
    if patient_column := find_patient_column(table):
        table = with_patient_column(table, patient_column)
    frame = table.frame
    named = [frame[name] for name in ("slide_id", "patient_id", "object_id") if name in frame]
    if "reader" in frame and not named:
        raise UserError(
            f"{path} doesn't say which reads are of one case. Add a column slide_id or object_id."
        )
    rows = frame.index.to_series().astype("str")
    if not {"reader", "slide_id", "object_id"} & set(frame):
        frame = frame.assign(object_id=rows)
    unit = named[0] if named else rows
    missing = [name for name in ("slide_id", "patient_id") if name not in frame]
    headers = {**table.headers, **{name: name for name in missing}}
    return replace(table, frame=frame.assign(**dict.fromkeys(missing, unit)), headers=headers)


def _from_long(table: Table) -> pd.DataFrame:
    found = ["label"] if "label" in table.frame else [name for name in _LABEL_HEADERS if name in table.frame]
    if len(found) != 1:
        raise UserError(
            f"{table.path} has a column {table.headers['reader']}, so it needs a column named label. "
            f"Its header has: {listed(table.headers.values())}."
        )
    labels = table.frame[found[0]]
    labels = labels[~is_missing(labels)]
    return pd.DataFrame({"reader": table.identifiers("reader", rows=labels.index), "label": labels})


def _from_wide(table: Table) -> pd.DataFrame:
    names = table.frame.columns.drop([*_COLUMNS, *find_marks(table, _COLUMNS).columns], errors="ignore")
    names = names[~names.str.fullmatch(_NOT_READERS)].drop(list(filter(is_patient_header, names)))
    unnamed = list(names[names.str.fullmatch(r"column_\d+")])
    if 0 < len(unnamed) < len(names):
        raise UserError(f"{table.path}: {listed(unnamed)} has no header. Name its reader, or delete it.")
    if names.empty or "label" in names:
        raise UserError(
            f"{table.path} needs either the columns reader and label, or a column named after each reader. "
            f"Its header has: {listed(table.headers.values())}."
        )
    return pd.concat(
        pd.DataFrame({"reader": table.headers[name], "label": table.frame[name]}) for name in names
    )


def _one_notation(labels: pd.Series) -> pd.Series:
    """Turn 2.0 and 2E+00 into 2. pandas writes 2.0 in any column with a gap, as when a reader skips a case."""
    return labels.str.replace(r"^(-?[0-9]+)(?:[.,]0{1,2}|(?:[.,]0+)?[eE]\+0+)$", r"\1", regex=True)


def _refuse_conflicts(table: Table, reads: pd.DataFrame, keys: list[str]) -> None:
    conflicting = reads[reads.duplicated(keys, keep=False)]
    if conflicting.empty:
        return
    (*_, slide, item, reader), first = next(iter(conflicting.groupby(keys)))
    what = f"object {item} of slide {slide}" if item else f"slide {slide}"
    others = sorted(set(conflicting["row"]) - set(first["row"]))
    also = f" See also rows {listed(others)}." if others else ""
    raise UserError(
        f"{table.path}, rows {listed(first['row'])}: {reader} gives {what} the labels "
        f"{listed(first['label'])}. Keep one, or tell the objects apart by object_id, "
        f"or name a second reading as another reader.{also}"
    )
