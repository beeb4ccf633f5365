"""A manifest in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest.paths import ManifestFolder
from lobule.frame import Box

Side = Literal["train", "test"]


@dataclass(frozen=True, slots=True)
class Entry:
    """One image, or one region of it."""

    patient_id: str
    slide_id: str
    image: Path
    annotations: tuple[Path, ...] = ()
    label: str | None = None
    site: str | None = None
    mpp: float | None = None
    split: Side | None = None
    region: Box | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Every other column. Text when read; paths and numbers may be given for writing."""
    row: int = field(default=0, compare=False)

    def has_labels(self, kind: str) -> bool:
        """Labels of "images" are in the manifest; "areas" and "points" are in annotation files."""
        return bool(self.label if kind == "images" else self.annotations)


@dataclass(frozen=True)
class Cohort:
    path: Path
    entries: tuple[Entry, ...]
    """Sorted by patient, then slide, so that the order of rows never matters."""

    def __post_init__(self) -> None:
        ordered = sorted(self.entries, key=attrgetter("patient_id", "slide_id"))
        object.__setattr__(self, "entries", tuple(ordered))

    @cached_property
    def patients(self) -> dict[str, tuple[Entry, ...]]:
        return {name: tuple(entries) for name, entries in groupby(self.entries, attrgetter("patient_id"))}

    def only(self, patient_ids: Iterable[str]) -> "Cohort":
        wanted = set(map(match_key, patient_ids))
        kept = (entries for name, entries in self.patients.items() if match_key(name) in wanted)
        return Cohort(self.path, tuple(entry for entries in kept for entry in entries))

    def resolve(self, text: str) -> Path:
        """The path in a cell of one of the other columns, whether or not the file exists."""
        folder = ManifestFolder(self.path)
        found = folder.matches(text)
        return found[0] if len(found) == 1 else Path(folder.literal(text))
