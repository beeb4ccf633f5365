"""Where each part of a run lies, and who may write there."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.cohort.splits import Fold, Split
from lobule.console import say
from lobule.errors import UserError
from lobule.files import is_disk_full, remove, remove_half_written, sole_writer, write_json
from lobule.inference.runs import FINAL
from lobule.jobs.slurm_queue import cancel_submitted

FORMAT_VERSION = 1
RECORD, LOCK = "run.json", ".lock"
CONFIG, SPLITS = "config.yaml", "splits.csv"
# The record goes last when a run is cleared, so that a kill meanwhile leaves a folder that is still known.
CONTENTS = (
    *("metrics.json", "report.html", CONFIG, SPLITS, "experiment.yaml", "tallies.npz", "truth.json"),
    *("folds.csv", "patients.csv", "curves.csv", "headline.csv", "figures", "tables"),
    *("models", "predictions", "overlays", "tallies", "checkpoints", RECORD),
)
# These say where things are or how they run. What they point to is fingerprinted by content.
INCIDENTAL = {
    *("cohort", "data", "out", "patients", "readers", "splits", "tiles", "start_from"),
    *("device", "workers", "launcher", "overwrite", "final"),
}
# The workers of a run that was killed hold its lock for a moment longer.
LOCK_SECONDS = 2


def final_fold(split: Split) -> Fold:
    """It trains on everyone outside the test set, and holds nobody out."""
    return Fold(FINAL, FINAL, 0, tuple(split.development), ())


@dataclass(frozen=True)
class RunFolder:
    path: Path
    id: str

    @property
    def jobs(self) -> Path:
        """Slurm's logs. Like checkpoints, they last until the run has finished."""
        return self.path / "checkpoints" / "jobs"

    def checkpoint(self, fold: Fold) -> Path:
        return self.path / "checkpoints" / f"{fold.name}.ckpt"

    def model(self, fold: Fold) -> Path:
        return self.path / "models" / fold.name

    def curves(self, fold: Fold) -> Path:
        return self.path / "models" / f"{fold.name}.curves.csv"

    def predictions(self, fold: Fold) -> Path:
        return self.path / "predictions" / fold.name

    def manifest(self, fold: Fold) -> Path:
        """Beside the whole run's, so that their relative paths are the same."""
        return self.path / "predictions" / f"{fold.name}.csv"

    def overlay(self, fold: Fold, entry: Entry) -> Path:
        return self.path / "overlays" / fold.name / f"{file_stem(entry.slide_id)}.jpg"

    def tallies(self, fold: Fold) -> Path:
        return self.path / "tallies" / f"{fold.name}.npz"

    def is_done(self, fold: Fold) -> bool:
        return self.model(fold).exists() and (self.tallies(fold).exists() or not fold.held_out)


@contextmanager
def claim_run_folder(path: Path, record: dict[str, Any], overwrite: bool) -> Iterator[RunFolder]:
    """Resume the run in `path` if its fingerprint is the same. Any other run there is first moved aside."""
    if path.is_file() or (not (path / RECORD).exists() and any((path / name).exists() for name in CONTENTS)):
        raise UserError(
            f"out: {path} holds files that aren't a run's, and training would replace them. Choose another folder."
        )
    path.mkdir(parents=True, exist_ok=True)
    with sole_writer(path / LOCK, f"training into {path}", LOCK_SECONDS), _full_disk_explained(path):
        cancel_submitted(RunFolder(path, "").jobs)
        earlier = json.loads((path / RECORD).read_bytes()) if (path / RECORD).exists() else {}
        if earlier.get("fingerprint") != record["fingerprint"]:
            _clear(path, keep=bool(earlier) and not overwrite)
            earlier = {"version": FORMAT_VERSION, "id": uuid.uuid4().hex, **record}
            write_json(path / RECORD, earlier)
        remove_half_written(path, *CONTENTS)
        yield RunFolder(path, earlier["id"])


@contextmanager
def _full_disk_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise UserError(
            f"The disk or your quota is full, while training into {path}. What had finished is whole. "
            "Make room, and the same command carries on."
        ) from error


def _clear(path: Path, keep: bool) -> None:
    # At the same depth, so that the relative paths in its predictions' manifest still hold.
    siblings = (path.resolve().with_name(f"{path.resolve().name}.earlier-{n}") for n in count(1))
    aside = next(folder for folder in siblings if not folder.exists())
    for item in (path / name for name in CONTENTS):
        if keep and item.exists():
            aside.mkdir(exist_ok=True)
            item.rename(aside / item.name)
        else:
            remove(item)
    if keep:
        say(f"{path} held a run of other data or settings, which is now in {aside}")
