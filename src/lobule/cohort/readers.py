"""Several readers' labels for the same slides or objects."""

from pathlib import Path

import pandas as pd

from lobule.cohort.identifiers import PATIENT_HEADERS, one_spelling
from lobule.errors import UserError, listed
from lobule.tables import Table, is_missing, read_table

_COLUMNS = {
    "slide_id": ("slide", "image", "image_id"),
    "object_id": ("object", "lesion_id", "lesion", "roi_id", "roi", "lobule_id", "tdlu_id"),
    "reader": ("reader_id", "rater", "observer", "annotator", "pathologist"),
}
_LABEL_HEADERS = ("grade", "score", "class", "rating", "level")
# Counting a consensus or a remark as one more reader would change every kappa.
_NOT_READERS = rf"patient_id|{'|'.join(PATIENT_HEADERS)}|site|split|fold|date|x|y|" + (
    r"(.*_)?(consensus|majority|comments?|notes?|remarks?)(_.*)?"
)
_READ = ["slide_id", "object_id", "reader"]


def read_readers(path: Path | str, by_row: bool = False) -> pd.DataFrame:
    """A row per read: the text `slide_id`, `object_id` ("" for a slide), `reader` and `label`, and `row`.

    `by_row` is for a table that stands alone. It needs no `slide_id`, and its reads also get a `patient_id`.
    """
    table = _self_contained(path) if by_row else read_table(path, ("slide_id",), _COLUMNS)
    reads = _from_long(table) if "reader" in table.frame else _from_wide(table)
    reads = reads[~is_missing(reads["label"])]
    if reads.empty:
        raise UserError(f"{table.path} holds no labels. Fill in at least one reader's.")
    reads = reads.assign(label=_one_notation(reads["label"]), row=reads.index)
    reads["slide_id"] = table.identifiers("slide_id", rows=reads.index).array
    reads["object_id"] = table.frame["object_id"].loc[reads.index].array if "object_id" in table.frame else ""
    if by_row:
        reads["patient_id"] = one_spelling(table.identifiers("patient_id", rows=reads.index)).array
    keys = ["patient_id", *_READ] if by_row else _READ
    reads = reads[[*keys, "label", "row"]].reset_index(drop=True)
    reads = reads.assign(**{name: one_spelling(reads[name]) for name in (*_READ, "label")})
    reads = reads.sort_values([*keys, "row"]).drop_duplicates([*keys, "label"])
    _refuse_conflicts(table, reads, keys)
    return reads.reset_index(drop=True)


def _self_contained(path: Path | str) -> Table:
    """Whichever of patient and slide isn't named is taken from the other, or from the object, or from the row."""
    aliases = _COLUMNS | {"patient_id": PATIENT_HEADERS, "object_id": (*_COLUMNS["object_id"], "id")}
    table = read_table(path, (), aliases, headless=True)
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
    return Table(table.path, frame.assign(**dict.fromkeys(missing, unit)), headers)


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
    names = table.frame.columns.drop(list(_COLUMNS), errors="ignore")
    names = names[~names.str.fullmatch(_NOT_READERS)]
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
    """pandas writes grade 2 as 2.0 in the column of any reader who skipped a case."""
    return labels.str.replace(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", regex=True)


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
