"""When two spellings mean one patient, and what their files are called."""

import hashlib
import re
import unicodedata

import pandas as pd

PATIENT_HEADERS = ("patient", "case_id", "case", "subject_id", "subject", "patient_number")

# Word processors turn hyphens into dashes, and pasted text carries characters of no width.
_LOOKALIKES = dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-") | dict.fromkeys(
    [0x00AD, *range(0x200B, 0x2010), *range(0x202A, 0x202F), 0x2060, 0xFEFF], ""
)
_PLAIN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,118}[A-Za-z0-9_-])?")
_RESERVED_BY_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def match_key(text: str) -> str:
    """Equal for spellings that differ only in case, spacing or Unicode form. `007` is still not `7`."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    return " ".join(text.casefold().split())


def one_spelling(cells: pd.Series) -> pd.Series:
    """Give cells with one `match_key` the spelling that sorts first, whatever their order."""
    first: dict[str, str] = {}
    spellings = sorted(cells.unique().tolist())
    chosen = {text: first.setdefault(match_key(text), " ".join(text.split())) for text in spellings}
    return cells if list(chosen.values()) == spellings else cells.map(chosen)


def file_stem(text: str) -> str:
    """A file name that is safe on any system. Append a suffix to it: it may hold dots."""
    if _PLAIN.fullmatch(text) and not _RESERVED_BY_WINDOWS.fullmatch(text):
        return text
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    readable = "_".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9-]*", unaccented))[:80] or "id"
    # No plain name has a tilde, so none can equal this one.
    return f"{readable}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:12]}"
