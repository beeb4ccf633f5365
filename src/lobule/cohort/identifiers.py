"""Patients' ids: which column holds them, when two spellings are one patient, and what their files are called."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lobule.errors import UserError, listed
from lobule.tables import Table, header_key, read_table

# Word processors turn hyphens into dashes, and pasted text carries characters of no width.
_LOOKALIKES = dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-") | dict.fromkeys(
    [0x00AD, *range(0x200B, 0x2010), *range(0x202A, 0x202F), 0x2060, 0xFEFF], ""
)
_PLAIN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,118}[A-Za-z0-9_-])?")
_LETTERS_OR_DIGITS = re.compile(r"\d+|[^\W\d_]+")
MOST_PARTS_OF_AN_ID = 16
_RESERVED_BY_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)

PATIENT = "patient_id"
ROW_NUMBERS = "row number"
MOST_CATEGORIES = 20
_ID_LIKE_HEADER = re.compile(r"(^|_)(id|no|nr|number|name)$|patient|case|slide|sample|image|file")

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


def match_key(text: str) -> str:
    """The key by which ids are compared. It ignores case, spacing and Unicode form, but `007` is not `7`."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    return " ".join(text.casefold().split())


class SimilarIds:
    """Patient ids, looked up whatever their punctuation and leading zeros. Ids are given back as `match_key`s.

    `007` is like `7`, `12.0` like `12`, and `P-01` like `P 1`. `1-11` and `11-1` are unlike: both have
    punctuation, and it makes different numbers of them. Each is like `111`.
    """

    def __init__(self, ids: Iterable[str]) -> None:
        self.keys = set(map(match_key, ids))
        self._by_parts: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._by_joined_parts: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for key in self.keys:
            self._by_parts[_parts(key)].add(key)
            self._by_joined_parts[_parts(key, join_numbers=True)].add(key)

    def like(self, name: str) -> set[str]:
        """The ids that may be other spellings of `name`, and `name` itself if it is here."""
        key = match_key(name)
        parts, joined = _parts(key), _parts(key, join_numbers=True)
        return set().union(
            self._by_parts.get(parts, ()),
            self._by_parts.get(joined, ()),
            self._by_joined_parts.get(parts, ()),
        )

    def meant_by(self, name: str) -> set[str]:
        """The id spelt as `name` is, or else those like it."""
        return self.keys & {match_key(name)} or self.like(name)

    def in_file_name(self, name: str) -> set[str]:
        """The ids in a name such as `P01_b` or `scan-p1`. One that is spelt exactly rules out looser readings."""
        key = match_key(name)
        spans = [word.span() for word in _LETTERS_OR_DIGITS.finditer(key)]
        pieces = {
            key[start:end]
            for first, (start, _) in enumerate(spans)
            for _, end in spans[first : first + MOST_PARTS_OF_AN_ID]
        }
        return self.keys & pieces or set().union(*map(self.like, pieces))


def _parts(key: str, join_numbers: bool = False) -> tuple[str, ...]:
    """An id's words and numbers, without punctuation, leading zeros or the `.0` that a spreadsheet adds."""
    text = re.sub(r"(?<=\d)[.,]0+$", "", key)
    text = re.sub(r"[\W_]+" if join_numbers else r"(?<=[^\W\d_])[\W_]+", "", text)
    return tuple(part.lstrip("0") for part in _LETTERS_OR_DIGITS.findall(text)) or (key,)


def one_spelling(cells: pd.Series) -> pd.Series:
    """Respell cells that have the same `match_key` alike, as the spelling that sorts first."""
    first: dict[str, str] = {}
    spellings = sorted(cells.unique().tolist())
    chosen = {text: first.setdefault(match_key(text), " ".join(text.split())) for text in spellings}
    return cells if list(chosen.values()) == spellings else cells.map(chosen)


def file_stem(text: str) -> str:
    """Turn an id into a file name that is safe on any system. It may hold dots, so append any suffix as text."""
    if _PLAIN.fullmatch(text) and not _RESERVED_BY_WINDOWS.fullmatch(text):
        return text
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    readable = "_".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9-]*", unaccented))[:80] or "id"
    # No plain name has a tilde, so none can equal this one.
    return f"{readable}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:12]}"


# Which column of a table names the patient.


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
    number_rows: bool = False,
) -> Table:
    """Read a table whose rows belong to patients, and call the column of their ids `patient_id`.

    Args:
        id_column: That column's header. By default it is one of `PATIENT_HEADERS`.
        setting: The setting by which the user can give `id_column`, for messages.
        required, aliases: The table's other columns, as for `read_table`.
        row_per_patient: If so, a column headed just `ID` will do when there is no other. In a table of slides
            it could as well number the slides.
        number_rows: If so, a table in which no column could name a patient or a slide has a patient for each row,
            such as "gbsg2 row 7". Published tables often come without ids. `headers` then gives `ROW_NUMBERS`.
    """
    last_resort = ("id",) if row_per_patient else ()
    headers = (id_column,) if id_column else (*PATIENT_HEADERS, *last_resort)
    table = read_table(path, required, aliases, one_of=headers)
    if id_column:
        name = next((name for name in table.headers if header_key(name) == header_key(id_column)), None)
    else:
        name = find_patient_column(table, setting) or next((n for n in last_resort if n in table.frame), None)
    if (
        name is None
        and number_rows
        and not id_column
        and not any(_could_be_ids(table, n) for n in table.frame)
    ):
        frame = table.frame.assign(**{PATIENT: f"{table.path.stem} row " + table.frame.index.astype("str")})
        return replace(table, frame=frame, headers={**table.headers, PATIENT: ROW_NUMBERS})
    if name is None:
        remedy = "Head the column of patients' ids patient_id"
        if setting:
            remedy = f"Name the column of patients' ids as {setting}=COLUMN"
        raise UserError(
            f"{table.path} has no column {id_column or PATIENT}. "
            f"Its header has: {listed(table.headers.values(), most=30)}. {remedy}."
        )
    return with_patient_column(table, name)


def _could_be_ids(table: Table, name: str) -> bool:
    """Whether a column is named as ids are, holds too many words for categories, or ties rows together in runs."""
    cells = table.frame[name]
    if _ID_LIKE_HEADER.search(name) or (cells.nunique() > MOST_CATEGORIES and not table.is_numeric(name)):
        return True
    # A patient's rows usually follow each other. A number that recurs by chance is scattered.
    runs = (cells != cells.shift()).sum()
    return bool(MOST_CATEGORIES < cells.nunique() == runs < 0.75 * len(cells))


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
