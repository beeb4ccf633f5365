"""What each manifest row holds, remembered until its files change so that large slides are hashed once."""

import json
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, Reading
from lobule.cohort.facts import Facts, class_name, gather_facts
from lobule.cohort.manifest import Cohort, Entry
from lobule.console import tracked
from lobule.digests import digest, digest_files
from lobule.errors import UserError
from lobule.files import write_text

CACHE_VERSION = 1


@dataclass(frozen=True)
class Inventory:
    """`facts` and `unreadable` are keyed by slide id; every row is in one of them."""

    cohort: Cohort
    reading: Reading
    facts: dict[str, Facts]
    unreadable: dict[str, str]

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

    def case(self, entry: Entry) -> Case:
        return Case(entry, self.reading)

    def fingerprint(self, entries: tuple[Entry, ...] | list[Entry]) -> str:
        """Changes when anything read from these rows would."""
        rows = [(e.patient_id, e.slide_id, e.label, e.region, self.facts[e.slide_id].inputs) for e in entries]
        return digest(rows, self.reading.icc, self.reading.masks, self.reading.unmarked)


def image_inventory(cohort: Cohort, reading: Reading, root: Path) -> Inventory:
    """Its facts are of the images alone, so no annotation file is read for it."""
    bare = Cohort(cohort.path, tuple(replace(entry, annotations=()) for entry in cohort.entries))
    return replace(take_inventory(bare, reading, root), cohort=cohort)


def take_inventory(cohort: Cohort, reading: Reading, root: Path) -> Inventory:
    folders = sorted({str(path.parent) for entry in cohort.entries[:1] for path in entry.annotations})
    name = digest(str(cohort.path), folders, CACHE_VERSION, version("lobule"))
    cache = root / ".lobule" / "inventory" / f"{name}.json"
    known = json.loads(cache.read_bytes()) if cache.exists() else {}
    image_digests: dict[Path, str] = {}
    records, facts, unreadable = {}, {}, {}
    for entry in tracked(cohort.entries, "Reading the cohort"):
        key = digest(
            [str(path) for path in (entry.image, *entry.annotations)],
            entry.mpp,
            entry.region,
            reading.mpp,
            reading.masks,
        )
        record = known.get(key)
        try:
            if record is None or _stamps(list(record["stamps"])) != record["stamps"]:
                record = _record(Case(entry, reading), image_digests)
        except (UserError, OSError) as error:
            unreadable[entry.slide_id] = str(error)
            continue
        records[key] = record
        facts[entry.slide_id] = Facts(**record["facts"])
    if records != known:
        write_text(cache, json.dumps(records))
    return Inventory(cohort, reading, facts, unreadable)


def _record(case: Case, image_digests: dict[Path, str]) -> dict:
    # Stamped before reading, so that a file edited meanwhile is read again next time.
    stamps = _stamps([str(path) for path in (*case.slide.files, *case.entry.annotations)])
    image = case.entry.image
    # The cores of a tissue microarray share one slide.
    if image not in image_digests:
        image_digests[image] = digest_files(case.slide.files)
    return {"stamps": stamps, "facts": asdict(gather_facts(case, image_digests[image]))}


def _stamps(paths: list[str]) -> dict[str, list[int]]:
    """The change time catches an edit that keeps the size and restores the modification time."""
    stats = {path: Path(path).stat() for path in paths}
    return {path: [s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for path, s in stats.items()}
