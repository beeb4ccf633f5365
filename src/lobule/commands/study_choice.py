"""Which study a command works in: that of its data, so that a study's folds and sealed test set hold from any folder.

The study is the one whose ledger lists the manifest, or else the one that the manifest lies in, or else that of the
working folder. If another study has sealed some of the same images for testing, the command is refused, unless
the working folder is no study at all: then it works in that other study.

A manifest in an archive shows no sign of the study that sealed its patients, and the archive may be read-only.
So each study that a command runs in is noted in the user's own state folder. The notes hold paths and hashes only.
"""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
import yaml
from platformdirs import user_state_path

from lobule.commands.inputs import DEMO
from lobule.errors import UserError
from lobule.files import digest, write_json
from lobule.settings import EvaluateSettings, PredictSettings, Settings
from lobule.study import LEDGERS, is_study, study_around, working_study

if TYPE_CHECKING:
    from lobule.cohort.manifest import Entry

# The settings that name a command's data. The first that is given decides the study.
DATA_SETTINGS = ("cohort", "table", "predictions")
# These also bring patients, whom no other study may have sealed.
FURTHER_DATA_SETTINGS = ("table", "second_cohort", "ihc", "ck5")
# A run records these paths, and `evaluate` looks for them again later.
RECORDED_PATHS = ("cohort", "table", "patients", "readers", "splits")
# Where `lobule import` and the DVC pipelines keep a study's own manifests.
OWN_FOLDERS = {"data", "inputs"}


@dataclass(frozen=True)
class _Ledger:
    """What one of a study's ledgers says of where its cohort lies, and of who is in the test set."""

    file: Path
    cohort_id: str
    manifests: tuple[Path, ...]
    is_sealed: dict[str, bool]

    @property
    def study(self) -> Path:
        return self.file.parents[2]

    @property
    def sealed(self) -> set[tuple[str, str]]:
        """The test patients, each with the cohort's id, which is the same in a copy of the ledger."""
        return {(self.cohort_id, patient) for patient, sealed in self.is_sealed.items() if sealed}

    def listing(self, manifest: Path) -> Path | None:
        """The manifest's path as the study knows it, if it does."""
        real = os.path.realpath(manifest)
        return next((path for path in self.manifests if os.path.realpath(path) == real), None)

    def sealed_images(self) -> set[str]:
        """The `_file_keys` of the test patients' images. Remembered, since a manifest can have very many rows."""
        files = [path for path in (self.file, *self.manifests) if path.is_file()]
        stamp = digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
        note = _notes() / f"{digest(str(self.file))}.json"
        with suppress(OSError, ValueError, KeyError):
            if (stored := json.loads(note.read_bytes()))["stamp"] == stamp:
                return set(stored["images"])
        from lobule.cohort.identifiers import match_key

        # A patient whom the ledger has yet to place may still be drawn for the test set.
        rows = [entry for manifest in files[1:] for entry in _manifest_rows(manifest)]
        sealed = (entry for entry in rows if self.is_sealed.get(match_key(entry.patient_id), True))
        images = set(_file_keys(path for entry in sealed for path in entry.sources))
        _write_note(note, {"stamp": stamp, "images": sorted(images)})
        return images


def _ledgers_of(study: Path) -> list[_Ledger]:
    """The study's ledgers that can be read. A damaged one is reported by the commands of its own study."""
    records = []
    for path in sorted(study.glob(LEDGERS)):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(path.read_bytes())
            manifests = tuple(Path(os.path.normpath(study / name)) for name in stored["manifests"])
            is_sealed = {patient: bool(place["test"]) for patient, place in stored["places"].items()}
            records.append(_Ledger(path, stored["cohort_id"], manifests, is_sealed))
    return records


def _manifest_rows(path: Path) -> "tuple[Entry, ...]":
    """A manifest's usable rows. A table of measurements has none."""
    # Imported late, since the command line starts through this module.
    from lobule.cohort.manifest import scan_manifest

    try:
        return scan_manifest(path)[0].entries
    except (UserError, OSError):
        return ()


def _file_keys(paths: Iterable[Path]) -> dict[str, str]:
    """Each file's real path, by a short hash of that path. All links to one file give the same key."""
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


def _known_studies() -> list[Path]:
    """The noted studies that still exist. Notes are never deleted, since a disk may just not be mounted."""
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
    with suppress(OSError, UnicodeError):
        write_json(note, content)


def choose_study(settings: Any) -> Path:
    """The study for a command with these settings. Raises `UserError` if two studies have a claim to its data."""
    runs = _runs(settings)
    of_runs = list(dict.fromkeys(study for run in runs for study in studies_holding(run)[:1]))
    finder = _StudyFinder(of_runs)
    given = [Path(text) for key in DATA_SETTINGS if (text := getattr(settings, key, None))]
    further = [Path(text) for key in FURTHER_DATA_SETTINGS if (text := getattr(settings, key, None))]
    if preset := _preset_manifest(settings):
        study, further = working_study(), [preset, *further]
    elif isinstance(settings, PredictSettings) and settings.images:
        study = _writable(studies_holding(Path(settings.images))[:1])
    elif isinstance(settings, PredictSettings) and given:
        study = finder.home_of(given[0])
        # Predicting a sealed patient reveals nothing, so two claims are no reason to refuse.
        with suppress(UserError):
            study = finder.study_of(given[0])
    elif given:
        study, further = finder.study_of(given[0]), [path for path in further if path != given[0]]
    elif isinstance(settings, EvaluateSettings) and runs and (data := _trained_on(runs[0], of_runs)):
        study = finder.study_of(data)
    else:
        study = _writable(of_runs if len(of_runs) == 1 else [])
    for path in further:
        if rivals := finder.rival_seals(path, study):
            raise _two_claims(path, study, rivals[0])
    return study


def anchor_paths(settings: Any, study: Path) -> None:
    """Make the paths that a run records absolute, for a command that was started outside its study."""
    records = _ledgers_of(study)
    for key in RECORDED_PATHS:
        if text := getattr(settings, key, None):
            path = Path(text)
            spellings = [*(record.listing(path) for record in records), path.parent.resolve() / path.name]
            # The folder must be the same, since a manifest's paths start from it.
            alike = (each for each in spellings if each and each.parent.resolve() == path.parent.resolve())
            in_study = (each for each in alike if each.is_relative_to(study))
            setattr(settings, key, str(next(in_study, _as_typed(path))))


def studies_holding(path: Path) -> list[Path]:
    """The study that a file really lies in, and then the one through whose link it was named."""
    working, holders = working_study(), []
    places = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent)), _as_typed(path)
    for study in (found.resolve() for found in map(study_around, places) if found):
        if os.environ.get("DVC_ROOT") and study == Path(os.environ["DVC_ROOT"]).resolve():
            # `dvc exp run --temp` works in a copy, which stands in for the study.
            study = working
        # Data may be kept in a DVC repository of its own, which is no study unless someone works in it.
        is_lobules = (study / "splits").is_dir() or (study / "train.py").is_file()
        if is_lobules or study == working or not is_study(working):
            holders.append(study)
    return list(dict.fromkeys(holders))


class _StudyFinder:
    """Weighs the studies that may have a claim to a manifest. Each ledger is read once."""

    def __init__(self, of_runs: Sequence[Path]) -> None:
        self.working, self.of_runs = working_study(), of_runs
        self.records = cache(_ledgers_of)

    def study_of(self, manifest: Path) -> Path:
        """The study of a manifest, or of a table of measurements."""
        if sealing := [record for record in self._listing(manifest) if record.sealed]:
            study = sealing[0].study
            # Studies that share an archive's manifest each keep their own split of it.
            if study != self.working and (rivals := self._not_sealed_in(study, sealing)):
                raise _two_claims(manifest, study, rivals[0])
            return study

        home = self.home_of(manifest)
        rivals = self.rival_seals(manifest, home)
        if not rivals:
            return home
        if is_study(home):
            raise _two_claims(manifest, home, rivals[0])
        # The working folder is no study, so the study that has sealed most of these patients is taken.
        study = max(rivals, key=lambda record: len(record.sealed)).study
        if others := self._not_sealed_in(study, rivals):
            raise _two_claims(manifest, study, others[0])
        return study

    def home_of(self, manifest: Path) -> Path:
        """The study that lists or holds the manifest, whoever else may have sealed its patients."""
        listing = self._listing(manifest)
        return listing[0].study if listing else _writable(studies_holding(manifest))

    def _listing(self, manifest: Path) -> list[_Ledger]:
        """The ledgers that have the manifest, among the studies that the command itself points to."""
        near = dict.fromkeys([*studies_holding(manifest), self.working, *self.of_runs])
        return [record for study in near for record in self.records(study) if record.listing(manifest)]

    def rival_seals(self, manifest: Path, home: Path) -> list[_Ledger]:
        """Other studies' ledgers that seal patients of this manifest, whom `home` would not keep out."""
        own = [record for record in self.records(home) if record.listing(manifest)]
        if any(record.sealed for record in own) or not manifest.is_file():
            return []
        others = [*studies_holding(manifest), self.working, *self.of_runs, *_known_studies()]
        if own and not self._seals_beside(home, others):
            return []
        rows = _manifest_rows(manifest)
        # Those whom the manifest itself marks for testing are sealed in any study.
        images = _file_keys(path for entry in rows if entry.split != "test" for path in entry.sources)
        folders = {os.path.split(path)[0] for path in images.values()}
        others += sorted(
            filter(is_study, {above for folder in map(Path, folders) for above in (folder, *folder.parents)})
        )
        rivals = []
        for record in self._seals_beside(home, others):
            shared = [images[key] for key in images.keys() & record.sealed_images()] if rows else []
            if record.listing(manifest):
                is_rival = bool(shared) or not rows
            else:
                is_rival = bool(shared) and not _is_separate(manifest, home, bool(own), record, shared)
            if is_rival:
                rivals.append(record)
        return rivals

    def _seals_beside(self, home: Path, studies: Iterable[Path]) -> list[_Ledger]:
        """The ledgers of these studies that seal anyone whom `home` doesn't."""
        records = [record for study in dict.fromkeys(studies) for record in self.records(study)]
        return self._not_sealed_in(home, records)

    def _not_sealed_in(self, study: Path, records: Iterable[_Ledger]) -> list[_Ledger]:
        """Those that seal anyone whom the study doesn't. A clone's ledger, or a copied one, seals the same."""
        sealed = set().union(*(record.sealed for record in self.records(study)))
        return [record for record in records if not record.sealed <= sealed]


def _is_separate(manifest: Path, home: Path, is_known: bool, other: _Ledger, shared: list[str]) -> bool:
    """Whether `home` is a study in its own right, with its own manifest of images in an archive that both read."""
    real = manifest.resolve()
    if not real.is_relative_to(home) or any(path.resolve().is_relative_to(home) for path in other.manifests):
        return False
    is_own = is_known or bool(OWN_FOLDERS.intersection(real.relative_to(home).parts))
    return is_own and not any(Path(image).is_relative_to(other.study) for image in shared)


def _two_claims(manifest: Path, study: Path, rival: _Ledger) -> UserError:
    return UserError(
        f"{manifest} has patients who are sealed for testing in the study {rival.study}, and not in {study}. "
        f"Work in {rival.study} with a manifest that lies there, or keep them sealed by copying "
        f"{rival.file.parent} into {study / 'splits'}. If that test set is no longer wanted, delete its folder. "
        "A separate study of an archive's images keeps a manifest of its own in its data/."
    )


def _writable(studies: Sequence[Path]) -> Path:
    """The first of these that can take results, or else the working folder's."""
    return next((study for study in studies if os.access(study, os.W_OK)), working_study())


def _as_typed(path: Path) -> Path:
    """The absolute path with its links kept, including any by which the shell entered the working folder."""
    for start in (Path(os.environ.get("PWD", "")).absolute(), Path.cwd()):
        typed = Path(os.path.normpath(start / path))
        if os.path.realpath(typed) == os.path.realpath(path):
            return typed
    return path.absolute()


def _preset_manifest(settings: Any) -> Path | None:
    """The manifest that `data=NAME` stands for, if the working folder's study has it. The demo is every study's own."""
    if not isinstance(settings, Settings) or settings.cohort or settings.data.name in (None, DEMO):
        return None
    manifest = working_study() / str(settings.data.manifest)
    return manifest if manifest.is_file() else None


def _runs(settings: Any) -> list[Path]:
    """The folders that `run`, `runs` or `proposals` names. MLflow's ids are not folders."""
    given: Any = next(
        filter(None, (getattr(settings, key, None) for key in ("run", "runs", "proposals"))), []
    )
    paths = [Path(str(each)) for each in (given if isinstance(given, list) else [given])]
    return [path for path in paths if os.path.isdir(path)]  # noqa: PTH112 (a name may be too long for Path)


def recorded_settings(run: Path) -> dict[str, Any]:
    """A run's config.yaml. If it is missing or damaged, the command that reads the run says so."""
    with suppress(OSError, yaml.YAMLError):
        if isinstance(recorded := yaml.safe_load((run / "config.yaml").read_bytes()), dict):
            return recorded
    return {}


def _trained_on(run: Path, studies: Sequence[Path]) -> Path | None:
    """The manifest or table that a run recorded, if it is still there."""
    recorded = recorded_settings(run)
    text = recorded.get("cohort") or recorded.get("table")
    places = [folder / text for folder in (*studies, Path())] if isinstance(text, str) else []
    return next(filter(Path.is_file, places), None)
