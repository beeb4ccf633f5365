"""A study's ledger: the record of each patient's fold and side, which keeps them there as the cohort changes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import count
from os.path import relpath
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lobule.cohort.cases import ReadOptions
from lobule.cohort.identifiers import SimilarIds, file_stem, match_key
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.manifest import Cohort, scan_manifest
from lobule.cohort.near_copies import copies_between
from lobule.errors import UserError, listed, refuse_newer
from lobule.files import digest, write_json
from lobule.frame import Box
from lobule.settings import Splitting

FORMAT_VERSION = 2
KEY_LENGTH = 16


@dataclass
class Assignment:
    """Where a study has put one patient: in or out of the test set, and in which fold."""

    test: bool | None = None
    """None until the patient has been put on a side."""
    folds: dict[str, int] = field(default_factory=dict)
    """The patient's fold under each scheme: a number of folds, a seed and a repeat."""


@dataclass
class Ledger:
    """One cohort's record of assignments, which is stored as splits/NAME/ledger.json.

    Patients who leave the manifest keep their assignment, should they return. `places` is keyed by `match_key`.
    """

    name: str
    cohort_id: str
    manifests: list[str] = field(default_factory=list)
    test_fraction: float = 0.0
    test_scorings: list[dict[str, str]] = field(default_factory=list)
    places: dict[str, Assignment] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)
    """The patient for each `image_key`, by which they are recognised under another id or manifest."""
    signatures: dict[str, str] = field(default_factory=dict)
    """The signature for each `image_key`, by which near copies are recognised."""
    distinct_ids: list[list[str]] = field(default_factory=list)
    """Pairs such as 007 and 7 that the user has said are two patients."""
    unrelated: list[str] = field(default_factory=list)
    """The names of ledgers whose patients, the user has said, only happen to have the same ids."""
    version: int = FORMAT_VERSION

    @cached_property
    def ids(self) -> SimilarIds:
        """The ids of the patients that it had when it was read."""
        return SimilarIds(self.places)

    def is_unrelated_to(self, other: "Ledger") -> bool:
        """Whether the user has said that these two cohorts only happen to share ids."""
        return other.name in self.unrelated or self.name in other.unrelated

    def write(self, root: Path) -> None:
        """Save it in the study at `root`, in the current format."""
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        stored |= {
            "places": {key: vars(place) for key, place in self.places.items()},
            "version": FORMAT_VERSION,
        }
        write_json(root / "splits" / self.name / "ledger.json", stored)


class _KnownPatient(NamedTuple):
    """A patient in one of the study's ledgers."""

    ledger: Ledger
    key: str

    @property
    def place(self) -> Assignment:
        return self.ledger.places[self.key]


@contextmanager
def cohort_ledger(
    inventory: Inventory, root: Path, save: bool, settings: Splitting | None = None
) -> Iterator[tuple[Ledger, dict[str, Assignment]]]:
    """Open the study's ledger for this cohort, or start one, and yield it with each patient's assignment.

    Ids such as `01` recur in unrelated cohorts, so a ledger is matched by images or by the manifest's path.

    Args:
        root: The study's folder.
        save: Whether to lock the ledger, and to save it if the block ends without an error.
        settings: If given, an id that may or may not be a known patient's is settled by `same_patients` and
            `distinct_ids`, or else refused.
    """
    cohort, manifest = inventory.cohort, Path(relpath(inventory.cohort.path, root)).as_posix()
    if save:
        (root / ".lobule").mkdir(exist_ok=True)
    with FileLock(root / ".lobule" / "splits.lock") if save else nullcontext():
        ledgers = read_ledgers(root)
        images, signatures = _images_of(inventory)
        originals = _with_originals(images, signatures, ledgers)
        everyones = set().union(*originals.values())

        def likeness(ledger: Ledger) -> tuple[bool, int, int]:
            by_id = settings is not None and settings.same_patients
            shared_ids = sum(bool(ledger.ids.like(name)) for name in cohort.patients) if by_id else 0
            return manifest in ledger.manifests, len(everyones & ledger.images.keys()), shared_ids

        related = sorted((ledger for ledger in ledgers if any(likeness(ledger))), key=likeness, reverse=True)
        related = related or [Ledger(_unused_name(cohort.path, ledgers), digest(sorted(everyones)))]
        ledger = related[0]
        ledger.manifests = sorted({*ledger.manifests, manifest})
        ledger.signatures |= signatures
        owners = {patient: _owners(patient, originals[patient], related) for patient in cohort.patients}
        namesakes = _settle_ids(cohort, owners, ledger, ledgers, settings) if settings else {}
        yield (
            ledger,
            {
                patient: _place(patient, images[patient], owners[patient], namesakes.get(patient, []), ledger)
                for patient in cohort.patients
            },
        )
        if save:
            for each in [ledger, *(old for old in ledgers if old.version == 1 and old is not ledger)]:
                each.write(root)


def read_ledgers(root: Path) -> list[Ledger]:
    """Read the ledgers of all the cohorts in a study."""
    ledgers = [_read(path) for path in sorted(root.glob("splits/*/ledger.json"))]
    for ledger in ledgers:
        if ledger.version == 1 and ledger.images:
            _add_signatures(ledger, root)
    return ledgers


def image_key(content: str, region: Box | None) -> str:
    """The key under which a ledger records an image, or a region of one."""
    return digest(content, region)[:KEY_LENGTH]


def cohort_name(manifest: Path) -> str:
    """A name for a cohort's folders: the manifest's stem or, for a `cohort.csv`, the name of its folder."""
    folder = manifest.absolute().parent.name
    return file_stem(folder if manifest.stem == "cohort" or folder == "demo" else manifest.stem)


def _images_of(inventory: Inventory) -> tuple[dict[str, set[str]], dict[str, str]]:
    """The keys of each patient's images and bags, and the signature for each key."""
    images, signatures = defaultdict(set), {}
    for entry, facts in inventory.rows():
        if not facts.blank:
            key = image_key(facts.content, entry.region)
            images[entry.patient_id].add(key)
            if entry.slide_id in inventory.signatures:
                signatures[key] = inventory.signatures[entry.slide_id]
            if bag := inventory.bags.get(entry.slide_id):
                images[entry.patient_id].add(image_key(bag.content, None))
    return images, signatures


def _with_originals(
    images: dict[str, set[str]], signatures: dict[str, str], ledgers: list[Ledger]
) -> dict[str, set[str]]:
    """The keys of each patient's images, together with those of known images that they are near copies of."""
    known = {key: signature for ledger in ledgers for key, signature in ledger.signatures.items()}
    new, old = [key for key in signatures if key not in known], list(known)
    originals = defaultdict(set)
    for copy, original in copies_between([signatures[key] for key in new], list(known.values())):
        originals[new[copy]].add(old[original])
    found = {name: keys.union(*(originals.get(key, ()) for key in keys)) for name, keys in images.items()}
    return defaultdict(set, found)


def _owners(patient: str, images: set[str], related: list[Ledger]) -> list[_KnownPatient]:
    """The patients under whom the study has seen these images, the likeliest first."""
    owners, key = [], match_key(patient)
    for known in related:
        names = {known.images[image] for image in images if image in known.images}
        owners += [
            _KnownPatient(known, owner) for owner in sorted(names, key=lambda name: (name != key, name))
        ]
    return owners


def _place(
    patient: str,
    images: set[str],
    owners: list[_KnownPatient],
    namesakes: list[_KnownPatient],
    ledger: Ledger,
) -> Assignment:
    """Find or make a patient's assignment. Images outrank ids, so a renamed or pooled patient keeps theirs."""
    key, earlier = match_key(patient), [*owners, *namesakes]
    if owners and key in ledger.places:
        known, owner = owners[0]
        key = owner if known is ledger else f"{known.name}/{owner}"
    if key not in ledger.places:
        ledger.places[key] = deepcopy(earlier[0].place) if earlier else Assignment()
    if any(each.place.test for each in earlier):
        ledger.places[key].test = True
    ledger.images.update(dict.fromkeys(sorted(images), key))
    return ledger.places[key]


def _settle_ids(
    cohort: Cohort,
    owners: dict[str, list[_KnownPatient]],
    ledger: Ledger,
    ledgers: list[Ledger],
    settings: Splitting,
) -> dict[str, list[_KnownPatient]]:
    """Match patients to known ones where only an id suggests it, as the user says. The ledger remembers a no."""
    _settle_spellings(cohort, ledger, settings)
    namesakes, questions = defaultdict(list), []
    others = [each for each in ledgers if settings.same_patients or not each.is_unrelated_to(ledger)]
    for patient, namesake in _namesakes(cohort, owners, ledger, others):
        is_respelt, is_here = namesake.key != match_key(patient), namesake.ledger is ledger
        if (is_respelt and settings.distinct_ids) or (is_here and settings.same_patients is False):
            ledger.distinct_ids.append(sorted([match_key(patient), namesake.key]))
        elif settings.same_patients:
            namesakes[patient].append(namesake)
        elif settings.same_patients is False:
            ledger.unrelated = sorted({*ledger.unrelated, namesake.ledger.name})
        # In another cohort, only a sealed patient would be harmed. Models check their own training patients.
        elif namesake.place.test or is_here:
            questions.append((patient, namesake))
    if questions:
        (patient, namesake), rest = questions[0], [name for name, _ in questions[1:]]
        sealed = "sealed " if namesake.place.test else ""
        name = patient if namesake.key == match_key(patient) else namesake.key
        also = f" The same goes for {listed(dict.fromkeys(rest))}." if rest else ""
        raise UserError(
            f"{cohort.path}: patient {patient} (row {cohort.patients[patient][0].row}) may be {sealed}patient {name} "
            f"of splits/{namesake.ledger.name}, and no image settles it.{also} Say same_patients=true if they are the "
            "same people, who then keep their place, or same_patients=false if not. The study remembers the answer."
        )
    return namesakes


def _settle_spellings(cohort: Cohort, ledger: Ledger, settings: Splitting) -> None:
    """Refuse two ids in one manifest that differ only in punctuation or zeros, unless the user has said so."""
    spelt, ids = {match_key(patient): patient for patient in cohort.patients}, SimilarIds(cohort.patients)
    alike = {(key, other) for key in spelt for other in ids.like(key) if key < other}
    pairs = sorted(alike.difference(map(tuple, ledger.distinct_ids)))
    if pairs and not settings.distinct_ids:
        named = (
            " and ".join(f"{spelt[key]} (row {cohort.patients[spelt[key]][0].row})" for key in pair)
            for pair in pairs
        )
        raise UserError(
            f"{cohort.path}: the patient ids {listed(named, 8)} differ only in punctuation or zeros. If they are one "
            "patient, spell them alike. If they are different patients, say distinct_ids=true. "
            "The study remembers the answer."
        )
    ledger.distinct_ids += map(list, pairs)


def _namesakes(
    cohort: Cohort, owners: dict[str, list[_KnownPatient]], ledger: Ledger, ledgers: list[Ledger]
) -> Iterator[tuple[str, _KnownPatient]]:
    """The study's patients who have one of these patients' ids, or nearly, and whom no image ties to them."""
    for known in ledgers:
        distinct = set(map(tuple, ledger.distinct_ids + known.distinct_ids))
        for patient in cohort.patients:
            key = match_key(patient)
            own = owners[patient][0].place if owners[patient] else ledger.places.get(key)
            if known is ledger:
                # Someone who has a place already keeps it, unless that would put a sealed patient in training.
                keys = known.ids.like(key) - {key}
                keys = {other for other in keys if own is None or known.places[other].test}
            else:
                is_settled = any(owner.ledger is known for owner in owners[patient])
                keys = set() if is_settled else known.ids.meant_by(key)
            for other in sorted(keys):
                if not (own and own.test) and tuple(sorted([key, other])) not in distinct:
                    yield patient, _KnownPatient(known, other)


def _unused_name(manifest: Path, ledgers: list[Ledger]) -> str:
    stem = cohort_name(manifest)
    taken = {ledger.name.casefold() for ledger in ledgers}
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in taken)


def _add_signatures(ledger: Ledger, root: Path) -> None:
    """Migrate from version 1, which had no signatures, by reading those of its manifests that still exist."""
    for manifest in ledger.manifests:
        with suppress(UserError, OSError):
            _, signatures = _images_of(
                image_inventory(scan_manifest(root / manifest)[0], ReadOptions(), root)
            )
            ledger.signatures |= {key: each for key, each in signatures.items() if key in ledger.images}


def _read(path: Path) -> Ledger:
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer(path, stored["version"], FORMAT_VERSION)
        places = {key: Assignment(**place) for key, place in stored["places"].items()}
        return Ledger(**stored | {"name": path.parent.name, "places": places})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it from git: it records who is in which fold."
        ) from error
