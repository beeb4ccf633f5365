"""When two spellings mean one patient, and what their files are called."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

# Word processors turn hyphens into dashes, and pasted text carries characters of no width.
_LOOKALIKES = dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-") | dict.fromkeys(
    [0x00AD, *range(0x200B, 0x2010), *range(0x202A, 0x202F), 0x2060, 0xFEFF], ""
)
_PLAIN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,118}[A-Za-z0-9_-])?")
_LETTERS_OR_DIGITS = re.compile(r"\d+|[^\W\d_]+")
MOST_PARTS_OF_AN_ID = 16
_RESERVED_BY_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def match_key(text: str) -> str:
    """Equal for spellings that differ only in case, spacing or Unicode form. `007` is still not `7`."""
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
