"""A study's memory of where each patient was put, so that nobody ever moves."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from os.path import relpath
from pathlib import Path

from filelock import FileLock

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.digests import digest
from lobule.errors import UserError, refuse_newer
from lobule.files import write_json

FORMAT_VERSION = 1


@dataclass
class Place:
    test: bool | None = None
    """None until the patient has been put on a side."""
    folds: dict[str, int] = field(default_factory=dict)
    """For each scheme (number of folds, seed and repeat)."""


@dataclass
class Ledger:
    """Patients who leave the manifest keep their place, should they return."""

    name: str
    cohort_id: str
    manifests: list[str] = field(default_factory=list)
    test_fraction: float = 0.0
    test_scorings: list[dict[str, str]] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)
    """Whose each image is, by its content. This knows a patient again under another id or manifest."""
    version: int = FORMAT_VERSION


@contextmanager
def cohort_ledger(inventory: Inventory, root: Path, save: bool) -> Iterator[tuple[Ledger, dict[str, Place]]]:
    """This cohort's ledger and each patient's place in it, under a lock. It is saved if the block ends well.

    Ids such as `01` recur in unrelated cohorts, so a ledger is matched by images or by the manifest's path.
    """
    folder = root / "splits"
    (root / ".lobule").mkdir(exist_ok=True)
    manifest = Path(relpath(inventory.cohort.path, root)).as_posix()
    images: dict[str, set[str]] = defaultdict(set)
    for entry, facts in inventory.rows():
        if not facts.blank:
            images[entry.patient_id].add(digest(facts.content, entry.region)[:16])
    everyones = set().union(*images.values())

    def likeness(ledger: Ledger) -> tuple[bool, int]:
        return manifest in ledger.manifests, len(everyones & ledger.images.keys())

    with FileLock(root / ".lobule" / "splits.lock"):
        ledgers = [_read(path) for path in sorted(folder.glob("*/ledger.json"))]
        related = sorted((ledger for ledger in ledgers if any(likeness(ledger))), key=likeness, reverse=True)
        related = related or [Ledger(_unused_name(inventory.cohort.path, ledgers), digest(sorted(everyones)))]
        ledger = related[0]
        ledger.manifests = sorted({*ledger.manifests, manifest})
        places = {patient: _place(patient, images[patient], related) for patient in inventory.cohort.patients}
        yield ledger, places
        if save:
            stored = vars(ledger) | {"places": {key: vars(place) for key, place in ledger.places.items()}}
            write_json(folder / ledger.name / "ledger.json", stored)


def cohort_name(manifest: Path) -> str:
    folder = manifest.absolute().parent.name
    return file_stem(folder if manifest.stem == "cohort" or folder == "demo" else manifest.stem)


def _place(patient: str, images: set[str], related: list[Ledger]) -> Place:
    """Images outrank ids: a patient who is renamed, or pooled from another cohort, takes their place along."""
    ledger, key = related[0], match_key(patient)
    owners = []
    for known in related:
        names = {known.images[image] for image in images if image in known.images}
        owners += [(known, owner) for owner in sorted(names, key=lambda name: (name != key, name))]
    if owners:
        known, owner = owners[0]
        if key in ledger.places:
            key = owner if known is ledger else f"{known.name}/{owner}"
        ledger.places.setdefault(key, deepcopy(known.places[owner]))
    place = ledger.places.setdefault(key, Place())
    if any(known.places[owner].test for known, owner in owners):
        place.test = True
    ledger.images.update(dict.fromkeys(sorted(images), key))
    return place


def _unused_name(manifest: Path, ledgers: list[Ledger]) -> str:
    stem = cohort_name(manifest)
    taken = {ledger.name.casefold() for ledger in ledgers}
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in taken)


def _read(path: Path) -> Ledger:
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer(path, stored["version"], FORMAT_VERSION)
        places = {key: Place(**place) for key, place in stored["places"].items()}
        return Ledger(**stored | {"name": path.parent.name, "places": places})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it from git: it records who is in which fold."
        ) from error
