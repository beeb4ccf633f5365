"""A manifest's rows in memory, with their paths and slide ids."""

# ManifestFolder uses strings and os.path: pathlib would double the time for a large manifest, and cannot fold "..".
# ruff: noqa: PTH100, PTH110, PTH111, PTH118, PTH208

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from lobule.cohort.identifiers import match_key
from lobule.errors import listed
from lobule.frame import Box
from lobule.study import study_around, study_root

_ON_WINDOWS = re.compile(r'"?([A-Za-z]:[\\/]|\\\\)')
_DEEPEST = 64  # the most folders of a path that are searched

Side = Literal["train", "test"]


@dataclass(frozen=True, slots=True)
class Entry:
    """One row of a manifest: an image, or one region of it. `row` is its number in a spreadsheet."""

    patient_id: str
    slide_id: str
    image: Path
    """The image's path. If the row has no image, this is the path of its bag, and `has_image` is false."""
    annotations: tuple[Path, ...] = ()
    label: str | None = None
    site: str | None = None
    mpp: float | None = None
    split: Side | None = None
    region: Box | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Every other column. Text when read; paths and numbers may be given for writing."""
    row: int = field(default=0, compare=False)
    embeddings: Path | None = None
    """The bag of the image's patch features."""
    proposed_regions: tuple[Path, ...] = ()
    """Annotation files of regions that were chosen for being hard, which are trained on but never scored."""

    @property
    def has_image(self) -> bool:
        return not self.embeddings or self.image != self.embeddings

    @property
    def sources(self) -> tuple[Path, ...]:
        """The image and the bag, or whichever of them the row has."""
        return (self.image, self.embeddings) if self.embeddings and self.has_image else (self.image,)

    @property
    def is_training_only(self) -> bool:
        """Whether the annotations include proposed regions, as in the rows that `with_proposed_regions` adds."""
        return any(path in self.annotations for path in self.proposed_regions)

    def has_labels(self, kind: str) -> bool:
        """Whether the row has a `label`, for the kind "images", or annotation files, for "areas" and "points"."""
        return bool(self.label if is_image_label(kind) else self.annotations)


@dataclass(frozen=True)
class Cohort:
    """A manifest's path and its rows."""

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
        """The cohort with only these patients' rows."""
        wanted = set(map(match_key, patient_ids))
        kept = (entries for name, entries in self.patients.items() if match_key(name) in wanted)
        return Cohort(self.path, tuple(entry for entries in kept for entry in entries))

    def resolve(self, text: str) -> Path:
        """The path in a cell of one of the other columns, whether or not the file exists."""
        folder = ManifestFolder(self.path)
        found = folder.matches(text)
        return found[0] if len(found) == 1 else Path(folder.literal(text))


class ManifestFolder:
    """Turns a manifest's cells, which may have been typed on another system, into absolute paths and back.

    Links are not resolved, since DVC's lead to files with no suffix.
    """

    def __init__(self, manifest: Path) -> None:
        self.folder = os.path.abspath(manifest.parent)
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._ways: dict[str, str] = {}
        self._in_study = cache(self._lies_in_study)

    @cached_property
    def _study(self) -> Path:
        return study_around(Path(self._real_folder)) or study_root()

    def _lies_in_study(self, folder: str) -> bool:
        return Path(folder).is_relative_to(self._study) or Path(folder).resolve().is_relative_to(self._study)

    @cached_property
    def _real_folder(self) -> str:
        """Where ".." starts from, by whichever link the manifest was reached."""
        return os.path.realpath(self.folder)

    def cell(self, path: Path) -> str:
        """A file's path relative to the manifest, with forward slashes."""
        folder, name = os.path.split(os.path.abspath(path))
        if folder not in self._ways:
            self._ways[folder] = self._way_to(folder)
        return self._ways[folder] + name

    def lasting_cell(self, path: Path) -> str:
        """A cell that survives moving the study: relative for files inside it, and absolute for those outside."""
        whole = os.path.abspath(path)
        is_afar = self._in_study(self.folder) and not self._in_study(os.path.split(whole)[0])
        return whole.replace(os.sep, "/") if is_afar else self.cell(path)

    def _way_to(self, folder: str) -> str:
        """What goes before the names of a folder's files. It is slow to work out, and tiles share folders."""
        start = self.folder
        if not Path(folder).is_relative_to(start):
            start = self._real_folder
            if self._in_study(folder) and not Path(folder).is_relative_to(self._study):
                folder = os.path.realpath(folder)  # a move would break the link that led into the study
        relative = os.path.relpath(folder, start)
        return "" if relative == "." else relative.replace(os.sep, "/") + "/"

    def literal(self, text: str) -> str:
        """The absolute path that a cell spells, whether or not it exists."""
        text = text.strip('"').replace("\\", "/")  # Windows' "Copy as path" adds the quotes
        if text.startswith("~/"):
            text = os.path.expanduser(text)
        return os.path.normpath(os.path.join(self._real_folder if ".." in text else self.folder, text))

    def matches(self, text: str) -> list[Path]:
        """The file as written, or else all that it could mean on this machine."""
        literal = self.literal(text)
        if os.path.exists(literal):
            return [Path(literal)]
        if not _ON_WINDOWS.match(text):
            return list(map(Path, self._ignoring_case(literal)))
        parts = re.split(r"[\\/]+", text.strip('"'))[1:][-_DEEPEST:]
        endings = (self.literal("/".join(parts[start:])) for start in range(len(parts)) if parts[-1])
        return [Path(found) for ending in endings for found in self._ignoring_case(ending)]

    def problem(self, text: str) -> str:
        """Why `matches` did not give exactly one file."""
        if found := self.matches(text):
            return f"{text} could be any of {listed(map(self.cell, found))}. Write the exact path."
        if _ON_WINDOWS.match(text):
            return (
                f"{text} is a Windows path, and nothing here matches it. Write it relative to the manifest."
            )
        return (
            f"there is no file {self.literal(text)}. "
            "Paths start from the manifest's folder and include the file's extension."
        )

    def _ignoring_case(self, path: str) -> list[str]:
        missing: list[str] = []
        while not os.path.exists(path):
            path, name = os.path.split(path)
            missing.append(name)
            if len(missing) > _DEEPEST:
                return []
        found = [path]
        for name in reversed(missing):
            found = [other for folder in found for other in self._listing(folder).get(match_key(name), ())]
        return [path for path in found if os.path.exists(path)]

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    listing[match_key(name)].append(os.path.join(folder, name))
        return self._listings[folder]


def slide_ids(entries: Sequence[Entry], folder: ManifestFolder) -> list[str]:
    """An id for each entry: the one given, or else its file's stem, lengthened only where that repeats.

    The ids are the same in any row order, and wherever the study lies.
    """
    ids = [entry.slide_id or entry.image.stem for entry in entries]
    for lengthened in (_with_patient, _with_place, _with_path):
        keys = list(map(match_key, ids))
        counts = Counter(keys)
        if len(counts) == len(ids):
            break
        ids = [
            lengthened(entry, folder) if counts[key] > 1 and not entry.slide_id else current
            for entry, current, key in zip(entries, ids, keys, strict=True)
        ]
    return ids


def _with_patient(entry: Entry, _: ManifestFolder) -> str:
    return f"{entry.patient_id}_{entry.image.stem}"


def _with_place(entry: Entry, folder: ManifestFolder) -> str:
    if entry.region:
        return f"{_with_patient(entry, folder)}_x{entry.region.x}_y{entry.region.y}"
    return "_".join([entry.patient_id, *folder.cell(entry.image).split("/")[-2:-1], entry.image.stem])


def _with_path(entry: Entry, folder: ManifestFolder) -> str:
    parts = [part for part in folder.cell(entry.image).split("/") if part != ".."]
    return "_".join([entry.patient_id, *parts, *map(str, entry.region or ())])


def is_image_label(kind: str) -> bool:
    """Whether labels of this kind are in the manifest's `label` column, rather than shapes in annotation files."""
    return kind == "images"
