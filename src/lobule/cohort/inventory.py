"""What each manifest row holds, remembered until its files change so that large slides are hashed once."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, Reading
from lobule.cohort.facts import Facts, class_name, gather_facts
from lobule.cohort.image_identity import ImageIdentity, identify_image
from lobule.cohort.manifest import Cohort, Entry
from lobule.cohort.near_copies import image_signature
from lobule.digests import digest
from lobule.errors import UserError
from lobule.files import write_text
from lobule.jobs.spreading import spread

CACHE_VERSION = 2
# Enough for the finest level of a signature, on a slide that is twice as long as it is wide.
THUMBNAIL_SIDE = 1536


@dataclass(frozen=True)
class Inventory:
    """`facts` and `unreadable` are keyed by slide id; every row is in one of them."""

    cohort: Cohort
    reading: Reading
    facts: dict[str, Facts]
    unreadable: dict[str, str]
    signatures: dict[str, str] = field(default_factory=dict)
    """By slide id, what a near copy is known by. Blank images have none, and none has with `check_copies=false`."""

    @property
    def synthetic(self) -> bool:
        return any(str(entry.extra.get("synthetic", "")).lower() == "true" for entry in self.cohort.entries)

    def rows(self) -> list[tuple[Entry, Facts]]:
        return [(e, self.facts[e.slide_id]) for e in self.cohort.entries if e.slide_id in self.facts]

    def labels(self, entry: Entry, kind: str) -> dict[str, int]:
        """How often each label of this kind occurs in a readable row."""
        if kind == "images":
            return {entry.label: 1} if entry.label else {}
        return self.facts[entry.slide_id].labels.get(kind, {})

    def classes(self, entry: Entry, class_map: ClassMap, kind: str) -> set[str]:
        names = (class_name(class_map, label) for label, count in self.labels(entry, kind).items() if count)
        return {name for name in names if name}

    def of_rows(self, entries: Sequence[Entry]) -> "Inventory":
        """Small enough to send to another process. The rows must be readable."""
        facts = {entry.slide_id: self.facts[entry.slide_id] for entry in entries}
        signatures = {slide: self.signatures[slide] for slide in facts if slide in self.signatures}
        return Inventory(Cohort(self.cohort.path, tuple(entries)), self.reading, facts, {}, signatures)

    def case(self, entry: Entry) -> Case:
        return Case(entry, self.reading)

    def fingerprint(self, entries: Iterable[Entry]) -> str:
        """Changes when anything read from these rows would."""
        rows = [(e.patient_id, e.slide_id, e.label, e.region, self.facts[e.slide_id].inputs) for e in entries]
        return digest(rows, self.reading.icc, self.reading.masks, self.reading.unmarked)


def image_inventory(cohort: Cohort, reading: Reading, root: Path) -> Inventory:
    """Its facts are of the images alone, so no annotation file is read for it."""
    bare = (replace(entry, annotations=()) if entry.annotations else entry for entry in cohort.entries)
    return replace(take_inventory(Cohort(cohort.path, tuple(bare)), reading, root), cohort=cohort)


def take_inventory(cohort: Cohort, reading: Reading, root: Path) -> Inventory:
    cache = _cache_file(cohort, root)
    known = json.loads(cache.read_bytes()) if cache.exists() else {}
    keys = [_key(entry, reading) for entry in cohort.entries]
    rows = dict(zip(keys, cohort.entries, strict=True))
    stale = {key: entry for key, entry in rows.items() if not _is_current(known.get(key))}
    read = spread(partial(_record, reading, {}), list(stale.values()), "Reading the cohort")
    fresh = dict(zip(stale, read, strict=True))
    records, facts, unreadable, signatures = {}, {}, {}, {}
    for key, entry in zip(keys, cohort.entries, strict=True):
        record = fresh[key] if key in fresh else known[key]
        if isinstance(record, str):
            unreadable[entry.slide_id] = record
        else:
            records[key], facts[entry.slide_id] = record, Facts(**record["facts"])
            if record["signature"] and reading.check_copies:
                signatures[entry.slide_id] = record["signature"]
    if records != known:
        # The cache only saves time, and the study may be read-only.
        with suppress(OSError):
            write_text(cache, json.dumps(records))
    return Inventory(cohort, reading, facts, unreadable, signatures)


def _cache_file(cohort: Cohort, root: Path) -> Path:
    """One manifest is read with its own annotations, with none and with predicted ones. Each keeps a file."""
    annotations = next((entry.annotations for entry in cohort.entries if entry.annotations), ())
    folders = sorted({str(path.parent) for path in annotations})
    name = digest(str(cohort.path), folders, CACHE_VERSION, version("lobule"))
    return root / ".lobule" / "inventory" / f"{name}.json"


def _key(entry: Entry, reading: Reading) -> str:
    paths = [str(path) for path in (entry.image, *entry.annotations)]
    return digest(paths, entry.mpp, entry.region, reading.mpp, reading.masks)


def _is_current(record: dict | None) -> bool:
    try:
        return record is not None and _stamps(record["stamps"]) == record["stamps"]
    except OSError:
        return False


def _record(reading: Reading, identities: dict[Path, ImageIdentity], entry: Entry) -> dict | str:
    """Or why the row can't be read."""
    case = Case(entry, reading)
    try:
        # Stamped before reading, so that a file edited meanwhile is read again next time.
        stamps = _stamps(map(str, (*case.slide.files, *entry.annotations)))
        # The cores of a tissue microarray share one slide.
        if entry.image not in identities:
            identities[entry.image] = identify_image(case.slide)
        facts = gather_facts(case, identities[entry.image])
        signature = (
            "" if facts.blank else image_signature(case.slide.thumbnail(THUMBNAIL_SIDE, case.extent)[0])
        )
        return {"stamps": stamps, "facts": vars(facts), "signature": signature}
    except (UserError, OSError) as error:
        return str(error)


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    """The change time catches an edit that keeps the size and restores the modification time."""
    stats = {path: os.stat(path) for path in paths}  # noqa: PTH116 (making a Path takes longer than the call)
    return {path: [s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for path, s in stats.items()}
