"""The studies that this user has worked in, and whom each has sealed.

A manifest in an archive shows no sign of the study that sealed its patients, and the archive may be read-only.
So each study that a command runs in is noted in the user's own state folder. The notes hold paths and hashes only.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from platformdirs import user_state_path

from lobule.digests import digest
from lobule.errors import UserError
from lobule.study import LEDGERS, is_study

if TYPE_CHECKING:
    from lobule.cohort.manifest import Entry


@dataclass(frozen=True)
class CohortRecord:
    """What one of a study's ledgers says of where its cohort lies, and of who is in the test set."""

    ledger: Path
    cohort_id: str
    manifests: tuple[Path, ...]
    is_sealed: dict[str, bool]

    @property
    def study(self) -> Path:
        return self.ledger.parents[2]

    @property
    def sealed(self) -> set[tuple[str, str]]:
        """The test patients, named so that they are the same in a copy of the ledger."""
        return {(self.cohort_id, patient) for patient, sealed in self.is_sealed.items() if sealed}

    def listing(self, manifest: Path) -> Path | None:
        """The manifest's path as the study knows it, if it does."""
        real = os.path.realpath(manifest)
        return next((path for path in self.manifests if os.path.realpath(path) == real), None)

    def sealed_images(self) -> set[str]:
        """The `file_keys` of the test patients' images. Remembered, since a manifest can have very many rows."""
        files = [path for path in (self.ledger, *self.manifests) if path.is_file()]
        stamp = digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
        note = _notes() / f"{digest(str(self.ledger))}.json"
        with suppress(OSError, ValueError, KeyError):
            if (stored := json.loads(note.read_bytes()))["stamp"] == stamp:
                return set(stored["images"])
        from lobule.cohort.identifiers import match_key

        # A patient whom the ledger has yet to place may still be drawn for the test set.
        rows = [entry for manifest in files[1:] for entry in manifest_rows(manifest)]
        images = set(file_keys(e.image for e in rows if self.is_sealed.get(match_key(e.patient_id), True)))
        _write_note(note, {"stamp": stamp, "images": sorted(images)})
        return images


def cohort_records(study: Path) -> list[CohortRecord]:
    """One for each ledger that can be read. A damaged one is reported by the commands of its own study."""
    records = []
    for path in sorted(study.glob(LEDGERS)):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(path.read_bytes())
            manifests = tuple(Path(os.path.normpath(study / name)) for name in stored["manifests"])
            is_sealed = {patient: bool(place["test"]) for patient, place in stored["places"].items()}
            records.append(CohortRecord(path, stored["cohort_id"], manifests, is_sealed))
    return records


def manifest_rows(path: Path) -> "tuple[Entry, ...]":
    """A manifest's usable rows. A table of measurements has none."""
    from lobule.cohort.manifest import scan_manifest

    try:
        return scan_manifest(path)[0].entries
    except (UserError, OSError):
        return ()


def file_keys(paths: Iterable[Path]) -> dict[str, str]:
    """Each file's real path, under a short hash of it. So a file is known by whichever link it is reached."""
    # Strings and os.path, and each folder resolved once: a set of tiles has hundreds of thousands of files.
    real_folder, keys = cache(os.path.realpath), {}
    for path in paths:
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if path.is_symlink() else f"{real_folder(folder)}{os.sep}{name}"
        keys[xxhash.xxh3_64_hexdigest(os.fsencode(real))] = real
    return keys


def remember_study(root: Path) -> None:
    """Note the study, so that its seal is found from its data even where that lies outside it."""
    note = _notes() / f"{digest(str(root))}.study"
    if not os.path.exists(note):  # noqa: PTH110 (Path raises where the home can't be read)
        _write_note(note, str(root))


def known_studies() -> list[Path]:
    """Those that are still where they were noted. One that is missing may be on a disk that isn't mounted."""
    studies = []
    for note in _notes().glob("[!.]*.study"):
        with suppress(OSError, ValueError, TypeError):
            if is_study(root := Path(json.loads(note.read_bytes()))):
                studies.append(root.resolve())
    return sorted(studies)


def _notes() -> Path:
    return user_state_path("lobule") / "studies"


def _write_note(note: Path, content: object) -> None:
    """A read-only home must not stop a command."""
    # Imported late, like the manifest's reader, since the command line starts through this module.
    from lobule.files import write_json

    with suppress(OSError, UnicodeError):
        write_json(note, content)
