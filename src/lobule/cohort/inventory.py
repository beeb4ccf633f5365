"""What each row of a manifest holds, remembered until its files change so that large slides are read once."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
import xxhash

from lobule.annotations import IGNORE, ClassMap, is_region
from lobule.annotations.readers import study_reader_digests
from lobule.annotations.table import DIMENSIONS
from lobule.cohort.alignment import Alignment, measure_alignment
from lobule.cohort.bags import BagFacts, BagHeader, identify_bag
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Cohort, Entry, is_image_label
from lobule.cohort.near_copies import image_signature
from lobule.errors import UserError, listed
from lobule.files import digest, digest_files, write_text
from lobule.frame import Window
from lobule.jobs.running import process_map
from lobule.slides import Slide, open_slide

# An image up to the first side is digested whole, and a larger one by squares of the second.
LARGEST_READ_WHOLE = 4096
SAMPLED_SIDE = 512

DIAMETERS_KEPT = 50
# A plain image up to this side, with nothing drawn on it, is a tile, and a set of tiles has blank ones.
LARGEST_TILE = 1024
GLANCE_SIDE = 256  # of the thumbnail in which stain is looked for

CACHE_VERSION = 3
# Enough for the finest level of a signature, on a slide that is twice as long as it is wide.
THUMBNAIL_SIDE = 1536


@dataclass(frozen=True)
class RowFacts:
    """What checks, splits and plans need to know about one readable row, without opening its files again."""

    content: str
    """A digest of the pixels, which stays the same when an image is saved in another lossless format.

    A row with only a bag has the digest of the slide that `lobule embed` made it from, or else that of the bag.
    """
    inputs: str
    """A digest of the image's bytes, the annotation files' bytes and the pixel size."""
    blank: bool
    extent: list[int]
    mpp: float | None
    whole_slide: bool
    scanner: str | None
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    """Shapes per label, under "areas" and "points"."""
    diameters: dict[str, list[float]] = field(default_factory=dict)
    """Evenly spaced quantiles of each area label's equivalent diameters, in level-0 pixels."""
    shapes: int = 0
    in_region: int = 0
    outside: list[str] = field(default_factory=list)
    """Ids of shapes that lie wholly off the image."""
    region_labels: list[str] = field(default_factory=list)
    masked: bool = False
    palette: list[list[Any]] = field(default_factory=list)
    """The file name, index and colour of each value in the paletted masks that were read by index."""
    notes: list[str] = field(default_factory=list)
    no_tissue: bool = False
    """Whether no tissue was found. It is never set for a tile, since sets of tiles have blank ones."""
    alignment: list[Any] = field(default_factory=list)
    """Records for `Alignment.from_json`."""
    unreviewed: dict[str, list[str]] = field(default_factory=dict)
    """Under "areas" and "points", the names of the files with such predictions that nobody has accepted."""


@dataclass(frozen=True)
class Inventory:
    """A cohort, with a summary of what each row's files hold. See `take_inventory`.

    Every row is either in `facts`, or in `unreadable` with the reason. Both are keyed by slide id.
    """

    cohort: Cohort
    reading: ReadOptions
    facts: dict[str, RowFacts]
    unreadable: dict[str, str]
    signatures: dict[str, str] = field(default_factory=dict)
    """By slide id, the signatures that find near copies. None for blank images, or with `check_copies=false`."""
    bags: dict[str, BagFacts] = field(default_factory=dict)
    """The header and digests of each readable bag of features, by slide id."""

    @property
    def synthetic(self) -> bool:
        return any(str(entry.extra.get("synthetic", "")).lower() == "true" for entry in self.cohort.entries)

    def rows(self) -> list[tuple[Entry, RowFacts]]:
        """Each readable row with its facts."""
        return [(e, self.facts[e.slide_id]) for e in self.cohort.entries if e.slide_id in self.facts]

    def labels(self, entry: Entry, kind: str) -> dict[str, int]:
        """How often each label of this kind occurs in a readable row."""
        if is_image_label(kind):
            return {entry.label: 1} if entry.label else {}
        return self.facts[entry.slide_id].labels.get(kind, {})

    def classes(self, entry: Entry, class_map: ClassMap, kind: str) -> set[str]:
        """The foreground classes that occur in a readable row."""
        names = (class_name(class_map, label) for label, count in self.labels(entry, kind).items() if count)
        return {name for name in names if name}

    def of_rows(self, entries: Sequence[Entry]) -> "Inventory":
        """The inventory of some readable rows, which is small enough to send to another process."""
        facts = {entry.slide_id: self.facts[entry.slide_id] for entry in entries}
        signatures = {slide: self.signatures[slide] for slide in facts if slide in self.signatures}
        bags = {slide: self.bags[slide] for slide in facts if slide in self.bags}
        return Inventory(Cohort(self.cohort.path, tuple(entries)), self.reading, facts, {}, signatures, bags)

    def case(self, entry: Entry) -> Case:
        """Open a row's files."""
        return Case(entry, self.reading)

    def fingerprint(self, entries: Iterable[Entry]) -> str:
        """A digest that changes whenever anything read from these rows would."""
        rows = [(e.patient_id, e.slide_id, e.label, e.region, self.facts[e.slide_id].inputs) for e in entries]
        return digest(rows, self.reading.icc, self.reading.masks, self.reading.unmarked)


class ImageIdentity(NamedTuple):
    """Digests that recognise an image under any name, and whether it is all one colour."""

    of_files: str
    of_pixels: str
    """The same for an image that is saved again in another lossless format."""
    blank: bool


def class_name(class_map: ClassMap, label: str) -> str | None:
    """The foreground class that a label maps to, if it does."""
    index = class_map.index(label) or 0
    return class_map.names[index - 1] if 0 < index < IGNORE else None


def take_inventory(cohort: Cohort, reading: ReadOptions, root: Path) -> Inventory:
    """Read every row of a cohort, in parallel. Rows whose files are unchanged come from the study's cache.

    Args:
        root: The study's folder, which holds the cache.
    """
    reads: dict[str, Callable[[], dict | str]] = {}
    identities: dict[Path, ImageIdentity] = {}
    keys = [_key(entry, reading) for entry in cohort.entries]
    for key, entry in zip(keys, cohort.entries, strict=True):
        if entry.has_image:
            reads[key] = partial(_record, reading, identities, entry)
        if entry.embeddings:
            reads[str(entry.embeddings)] = partial(_bag_record, entry.embeddings)
    records = _cached(reads, _cache_file(cohort, root))
    inventory = Inventory(cohort, reading, {}, {})
    for key, entry in zip(keys, cohort.entries, strict=True):
        image, bag, slide = records.get(key), records.get(str(entry.embeddings)), entry.slide_id
        if reasons := [record for record in (image, bag) if isinstance(record, str)]:
            inventory.unreadable[slide] = " ".join(reasons)
            continue
        if bag:
            inventory.bags[slide] = BagFacts(bag["content"], bag["inputs"], BagHeader(*bag["header"]))
        inventory.facts[slide] = (
            RowFacts(**image["facts"]) if image else _without_image(inventory.bags[slide])
        )
        if image and image["signature"] and reading.check_copies:
            inventory.signatures[slide] = image["signature"]
    return inventory


def _cached(reads: dict[str, Callable[[], dict | str]], cache: Path) -> dict[str, Any]:
    """The result of each read, from the cache if its files are unchanged. Text is the reason why one failed."""
    known = _read_cache(cache)
    stale = {key: read for key, read in reads.items() if not _is_current(known.get(key))}
    fresh = dict(zip(stale, process_map(call, list(stale.values()), "Reading the cohort"), strict=True))
    records = {key: fresh[key] if key in fresh else known[key] for key in reads}
    if (sound := {key: record for key, record in records.items() if isinstance(record, dict)}) != known:
        # The cache only saves time, and the study may be read-only.
        with suppress(OSError):
            write_text(cache, json.dumps(sound))
    return records


def image_inventory(cohort: Cohort, reading: ReadOptions, root: Path) -> Inventory:
    """Take an inventory of the images alone, without reading any annotation file."""
    bare = (replace(entry, annotations=()) if entry.annotations else entry for entry in cohort.entries)
    return replace(take_inventory(Cohort(cohort.path, tuple(bare)), reading, root), cohort=cohort)


def share_cache(manifest: Path, other: Path, root: Path) -> None:
    """Give another manifest of the same images what `image_inventory` found, so that no slide is read again."""
    caches = [
        _cache_file(Cohort(Path(os.path.normpath(path.absolute())), ()), root) for path in (other, manifest)
    ]
    with suppress(OSError):
        write_text(caches[0], json.dumps(_read_cache(caches[0]) | _read_cache(caches[1])))


def _read_cache(cache: Path) -> dict[str, Any]:
    return json.loads(cache.read_bytes()) if cache.exists() else {}


def _cache_file(cohort: Cohort, root: Path) -> Path:
    """The cache for a manifest. Reading it with its own, no or predicted annotations gives a file each."""
    annotations = next((entry.annotations for entry in cohort.entries if entry.annotations), ())
    folders = sorted({str(path.parent) for path in annotations})
    name = digest(str(cohort.path), folders, CACHE_VERSION, version("lobule"))
    return root / ".lobule" / "inventory" / f"{name}.json"


def _key(entry: Entry, reading: ReadOptions) -> str:
    paths = [str(path) for path in (entry.image, *entry.annotations)]
    readers = study_reader_digests(entry.annotations)
    return digest(paths, entry.mpp, entry.region, reading.mpp, reading.masks, *readers)


def _is_current(record: dict | None) -> bool:
    try:
        return record is not None and _stamps(record["stamps"]) == record["stamps"]
    except OSError:
        return False


def _record(reading: ReadOptions, identities: dict[Path, ImageIdentity], entry: Entry) -> dict | str:
    """Read a row into a record for the cache, or else give the reason why it can't be read."""
    case = Case(entry, reading)
    try:
        # Stamped before reading, so that a file edited meanwhile is read again next time.
        stamps = _stamps(map(str, (*case.slide.files, *entry.annotations)))
        # The cores of a tissue microarray share one slide.
        if entry.image not in identities:
            identities[entry.image] = identify_image(case.slide)
        facts = _gather_facts(case, identities[entry.image])
        signature = (
            "" if facts.blank else image_signature(case.slide.thumbnail(THUMBNAIL_SIDE, case.extent)[0])
        )
        return {"stamps": stamps, "facts": vars(facts), "signature": signature}
    except (UserError, OSError) as error:
        return str(error)


def _bag_record(path: Path) -> dict | str:
    try:
        return {"stamps": _stamps([str(path)]), **identify_bag(path)._asdict()}
    except (UserError, OSError) as error:
        return str(error)


def _without_image(bag: BagFacts) -> RowFacts:
    return RowFacts(bag.header.image or bag.content, bag.inputs, False, [0, 0, 0, 0], None, False, None)


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    """What shows that files have changed. The change time catches an edit that restores the size and date."""
    stats = {path: os.stat(path) for path in paths}  # noqa: PTH116 (making a Path takes longer than the call)
    return {path: [s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for path, s in stats.items()}


# Reading one row.


def identify_image(slide: Slide) -> ImageIdentity:
    """Digest an image's files and its pixels."""
    as_stored = open_slide(slide.path) if slide.icc else slide
    of_files, hasher, blank = digest_files(slide.files), xxhash.xxh3_128(), True
    for window in _samples(slide):
        rgb = as_stored.read_window(window).ravel()
        hasher.update(rgb.data)
        blank = blank and bool((rgb[3:] == rgb[:-3]).all())  # Each pixel is like the one before.
    if blank and slide.whole_slide:  # The samples missed its tissue.
        return ImageIdentity(of_files, of_files, blank=False)
    return ImageIdentity(of_files, digest(hasher.hexdigest(), slide.width, slide.height), blank)


def _samples(slide: Slide) -> list[Window]:
    """The windows to digest. A large slide gets a few squares, which survive relabelling and anonymising."""
    if max(slide.width, slide.height) <= LARGEST_READ_WHOLE:
        return [Window(0, 0, slide.width, slide.height)]
    x, y, width, height = slide.bounds
    return [
        Window(x + width * across // 4, y + height * down // 4, SAMPLED_SIDE, SAMPLED_SIDE)
        for across in (1, 2, 3)
        for down in (1, 2, 3)
    ]


def _gather_facts(case: Case, identity: ImageIdentity) -> RowFacts:
    slide, entry = case.slide, case.entry
    if not case.extent.width or not case.extent.height:
        raise UserError(f"the region lies outside {entry.image}, which is {slide.width} x {slide.height} px.")
    alignment = measure_alignment(case) if entry.annotations else []
    return RowFacts(
        content=identity.of_pixels,
        inputs=digest(
            identity.of_files,
            digest_files(entry.annotations),
            slide.mpp,
            *study_reader_digests(entry.annotations),
        ),
        blank=identity.blank,
        extent=list(case.extent),
        mpp=slide.mpp,
        whole_slide=slide.whole_slide,
        scanner=slide.scanner,
        no_tissue=_lacks_tissue(case, alignment),
        alignment=[record.to_json() for record in alignment],
        **(_annotation_facts(case) if entry.annotations else {}),
    )


def _lacks_tissue(case: Case, alignment: list[Alignment]) -> bool:
    is_small = not case.slide.whole_slide and max(case.extent[2:]) <= LARGEST_TILE
    if is_small and not alignment:
        return False
    # Shapes that follow their image closely show that there is something to follow.
    if any(record.given.is_good for record in alignment):
        return False
    # Finding tissue takes a second on a whole slide, and a glance at its pink and purple spares that for most.
    rgb, _ = case.slide.thumbnail(GLANCE_SIDE, case.extent)
    sample = rgb[::2, ::2].reshape(-1, 3)
    red, green, blue = (np.quantile(sample, 0.99, axis=0) - sample).T
    stained = (green > red + 10) & (green > blue + 10) & (sample.max(axis=1) > 120)
    return bool(stained.mean() < 0.01 and not case.tissue.mask.any())


def _annotation_facts(case: Case) -> dict:
    annotations = case.annotations
    shapes, notes = annotations.shapes, list(annotations.notes)
    geometries, names = shapes["geometry"].to_numpy(), shapes["label"].to_numpy()
    dimensions, own = shapely.get_dimensions(geometries), case.reaches(geometries)
    labels = {}
    for kind, dimension in DIMENSIONS.items():
        anywhere, here = set(names[dimensions == dimension]), Counter(names[own & (dimensions == dimension)])
        labels[kind] = {label: here[label] for label in sorted(anywhere) if not is_region(label)}
    diameters = {
        label: _diameters(geometries[own & (dimensions == DIMENSIONS["areas"]) & (names == label)])
        for label, count in labels["areas"].items()
        if count
    }
    unreviewed: dict[str, list[str]] = {}
    for file in annotations.unreviewed:
        predicted = own & ((shapes["file"] == file) & (shapes["origin"] == "predicted")).to_numpy()
        for kind, dimension in DIMENSIONS.items():
            if (dimensions[predicted] == dimension).any():
                unreviewed.setdefault(kind, []).append(annotations.files[file].name)
    if (lines := dimensions == 1).any():
        notes.append(
            f"lines are neither areas nor points, and play no part: {listed(shapes['id'][lines], 5)}"
        )
    return {
        "labels": labels,
        "diameters": diameters,
        "shapes": len(shapes),
        "in_region": int(own.sum()),
        "outside": case.shapes_off_image(),
        "region_labels": sorted(filter(is_region, set(names))),
        "masked": bool(annotations.masks),
        "palette": [
            [annotations.files[file].name, index, colour]
            for file, cover in annotations.masks.items()
            for index, colour in cover.palette
        ],
        "notes": notes,
        "unreviewed": unreviewed,
    }


def _diameters(outlines: np.ndarray) -> list[float]:
    kept = min(len(outlines), DIAMETERS_KEPT)
    return np.quantile(2 * np.sqrt(shapely.area(outlines) / np.pi), (np.arange(kept) + 0.5) / kept).tolist()
