"""Which column of a table names the patient."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lobule.errors import UserError, listed
from lobule.tables import Table, header_key, read_table

PATIENT = "patient_id"

# The headers of TCGA's barcode in its own files and in the GDC's.
_BARCODES = ("bcr_patient_barcode", "cases.submitter_id", "case_submitter_id", "submitter_id")
PATIENT_HEADERS = (
    *(
        f"{person}_{suffix}".rstrip("_")
        for person in ("patient", "case", "subject", "participant", "donor")
        for suffix in ("", "id", "identifier", "number", "no", "nr", "code", "barcode")
    ),
    *("study_id", "study_number", "study_no", "record_id", "person_id", "pat_id", "pt_id", "pid"),
    *("mrn", "pseudonym", "usubjid", "subjid"),
    *_BARCODES,
)
_HEADER_KEYS = frozenset(map(header_key, PATIENT_HEADERS))
_BARCODE_KEYS = frozenset(map(header_key, _BARCODES))


def is_patient_header(spelling: str) -> bool:
    """Whether this is one of the usual headers of a patient's id."""
    return header_key(spelling) in _HEADER_KEYS


def read_patient_rows(
    path: Path | str,
    id_column: str | None = None,
    *,
    setting: str | None = None,
    required: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    row_per_patient: bool = False,
) -> Table:
    """Read a table whose rows belong to patients, and call the column of their ids `patient_id`.

    Args:
        id_column: That column's header. By default it is one of `PATIENT_HEADERS`.
        setting: The setting by which the user can give `id_column`, for messages.
        required, aliases: The table's other columns, as for `read_table`.
        row_per_patient: If so, a column headed just `ID` will do when there is no other. In a table of slides
            it could as well number the slides.
    """
    last_resort = ("id",) if row_per_patient else ()
    headers = (id_column,) if id_column else (*PATIENT_HEADERS, *last_resort)
    table = read_table(path, required, aliases, one_of=headers)
    if id_column:
        name = next((name for name in table.headers if header_key(name) == header_key(id_column)), None)
    else:
        name = find_patient_column(table, setting) or next((n for n in last_resort if n in table.frame), None)
    if name is None:
        remedy = "Head the column of patients' ids patient_id"
        if setting:
            remedy = f"Name the column of patients' ids as {setting}=COLUMN"
        raise UserError(
            f"{table.path} has no column {id_column or PATIENT}. "
            f"Its header has: {listed(table.headers.values(), most=30)}. {remedy}."
        )
    return with_patient_column(table, name)


def find_patient_column(table: Table, setting: str | None = None) -> str | None:
    """The one column with a usual header for a patient's id, if any. Two that differ are refused."""
    frame = table.frame
    names = [name for name in frame if is_patient_header(name)]
    barcodes = [name for name in names if header_key(name) in _BARCODE_KEYS]
    if plain := [name for name in names if header_key(name) == header_key(PATIENT)]:
        names = plain
        # TCGA's own patient_id is only the end of the barcode, by which slides are named.
        if barcodes and "image" not in frame:
            ends = frame[barcodes[0]].str.extract(r"^TCGA-\w\w-(\w+)$", expand=False)
            names = barcodes[:1] if (ends.str.lstrip("0") == frame[plain[0]].str.lstrip("0")).all() else plain
    elif barcodes:
        names = [name for name in names if name != "case_id"]  # the GDC's internal key
    if len(names) > 1 and "study_id" in names and frame["study_id"].nunique() == 1:
        names.remove("study_id")  # the name of the study, as cBioPortal gives it
    if not all(frame[name].equals(frame[names[0]]) for name in names):
        remedy = f"Choose one as {setting}=COLUMN" if setting else "Head the right one patient_id"
        raise UserError(
            f"{table.path}: any of the columns {listed(repr(table.headers[name]) for name in names)} could "
            f"name the patient, and they differ. {remedy}."
        )
    return names[0] if names else None


def with_patient_column(table: Table, name: str) -> Table:
    """The table with this column as `patient_id`, in place of any other of that name."""
    kept = {old: PATIENT if old == name else old for old in table.headers if old == name or old != PATIENT}
    headers = {new: table.headers[old] for old, new in kept.items()}
    return replace(table, frame=table.frame[list(kept)].rename(columns=kept), headers=headers)
