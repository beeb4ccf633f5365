"""A study's memory of where each patient was put, so that nobody ever moves."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from os.path import relpath
from pathlib import Path

from filelock import FileLock

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.digests import digest
from lobule.errors import UserError
from lobule.files import write_json

FORMAT_VERSION = 1


@dataclass
class Ledger:
    """Patients are keyed by `match_key`. Those who leave the manifest keep their place, should they return."""

    name: str
    cohort_id: str
    manifests: list[str] = field(default_factory=list)
    images: dict[str, str] = field(default_factory=dict)
    """One image's content for each patient, by which another manifest of the same people is recognised."""
    test_fraction: float = 0.0
    test: list[str] = field(default_factory=list)
    development: list[str] = field(default_factory=list)
    folds: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each scheme (number of folds, seed and repeat), each patient's fold."""
    version: int = FORMAT_VERSION


@contextmanager
def cohort_ledger(inventory: Inventory, root: Path, save: bool) -> Iterator[Ledger]:
    """The ledger of this cohort, under a lock; it is saved if the block ends well.

    Ids such as `01` recur in unrelated cohorts, so a ledger is matched by images or by the manifest's path.
    """
    folder = root / "splits"
    (root / ".lobule").mkdir(exist_ok=True)
    manifest = Path(relpath(inventory.cohort.path, root)).as_posix()
    images = {(match_key(e.patient_id), facts.content) for e, facts in inventory.rows() if not facts.blank}
    with FileLock(root / ".lobule" / "splits.lock"):
        ledgers = [_read(path) for path in sorted(folder.glob("*/ledger.json"))]
        ledger = _best_match(ledgers, manifest, images) or Ledger(
            _unused_name(inventory.cohort.path, ledgers), digest(sorted(images))
        )
        ledger.manifests = sorted({*ledger.manifests, manifest})
        ledger.images = dict(sorted((ledger.images | dict(sorted(images))).items()))
        yield ledger
        if save:
            write_json(folder / ledger.name / "ledger.json", asdict(ledger))


def cohort_name(manifest: Path) -> str:
    return file_stem(manifest.absolute().parent.name if manifest.stem == "cohort" else manifest.stem)


def _best_match(ledgers: list[Ledger], manifest: str, images: set[tuple[str, str]]) -> Ledger | None:
    def likeness(ledger: Ledger) -> tuple[bool, int]:
        return manifest in ledger.manifests, len(images & ledger.images.items())

    return max((ledger for ledger in ledgers if any(likeness(ledger))), key=likeness, default=None)


def _unused_name(manifest: Path, ledgers: list[Ledger]) -> str:
    stem = cohort_name(manifest)
    taken = {ledger.name.casefold() for ledger in ledgers}
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in taken)


def _read(path: Path) -> Ledger:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer Lobule. Upgrade to read it.")
        return Ledger(**stored | {"name": path.parent.name})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it from git: it records who is in which fold."
        ) from error
