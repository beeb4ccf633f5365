"""Where each part of a run lies, and how a folder is taken over from an earlier run."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.cohort.splits import Fold, Split
from lobule.console import say
from lobule.errors import UserError, refuse_newer
from lobule.files import remove, write_json, write_text
from lobule.inference.runs import FINAL
from lobule.jobs.slurm import cancel_submitted
from lobule.outputs import UNHASHED_MARK, Output, claim_folder, copy_file, earlier_name, staging_folder

FORMAT_VERSION = 1
COMMAND = "train"
RECORD, CONFIG, SPLITS = "run.json", "config.yaml", "splits.csv"
# Lobule's own scratch space, which is deleted when the run has finished.
CHECKPOINTS = ".checkpoints"
TOP_FILES = (
    *("metrics.json", "report.html", CONFIG, SPLITS, "experiment.yaml", "tallies.npz", "truth.json"),
    *("folds.csv", "patients.csv", "curves.csv", "headline.csv", "headline.json", RECORD),
)
FOLDERS = ("figures", "tables", "models", "predictions", "overlays", "tallies")
# The files of a run of Lobule 0.3 that must make way for a new run. Others, such as predicted shapes, can stay.
UNHASHED_FILES = (
    *(
        "models/*/model.*",
        "models/*/weights.safetensors",
        "models/*/tabular.json",
        "models/*/estimator.skops",
    ),
    *("models/*.curves.csv", "overlays/*/*.jpg", "tallies/*.npz", "checkpoints/*.ckpt"),
    *("predictions/fold_*.csv", "predictions/cohort*.csv", "predictions/out_of_fold*.csv"),
    *("predictions/*/*.probabilities.*", *TOP_FILES),
)
# These settings say where things are or how they run. What they point to is fingerprinted by content.
INCIDENTAL = {
    *("cohort", "data", "out", "patients", "patient_column", "readers", "splits", "tiles", "start_from"),
    *("device", "workers", "launcher", "overwrite", "final", "checkpoint_minutes", "name"),
    *("same_patients", "distinct_ids", "check_copies", "check_alignment"),
}


def final_fold(split: Split) -> Fold:
    """The fold that trains on everyone outside the test set, and holds nobody out."""
    return Fold(FINAL, FINAL, 0, tuple(split.development), ())


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files. `id` is the run's key in MLflow."""

    path: Path
    id: str

    def output(self, part: str) -> Output:
        """One of the groups of files that are committed together."""
        return Output(self.path, COMMAND, part)

    def model_output(self, fold: Fold) -> Output:
        return self.output(f"{fold.name}.model")

    def scores_output(self, fold: Fold) -> Output:
        return self.output(f"{fold.name}.scores")

    def is_done(self, fold: Fold) -> bool:
        return self.model_output(fold).is_complete() and (
            not fold.held_out or self.scores_output(fold).is_complete()
        )

    def staged(self, path: Path, staging: Path) -> Path:
        """Where one of the run's files is written before it is committed."""
        return staging / path.relative_to(self.path)

    @property
    def jobs(self) -> Path:
        """Slurm's logs."""
        return self.path / CHECKPOINTS / "jobs"

    def work(self, fold: Fold) -> Path:
        """A fold's checkpoint and curves while it trains, and its model until that is committed."""
        return self.path / CHECKPOINTS / fold.name

    def model(self, fold: Fold) -> Path:
        return self.path / "models" / fold.name

    def curves(self, fold: Fold) -> Path:
        return self.path / "models" / f"{fold.name}.curves.csv"

    def hardware(self, fold: Fold) -> Path:
        """What the fold was trained on, and in which precision."""
        return self.path / "models" / f"{fold.name}.hardware.json"

    def predictions(self, fold: Fold, entries: Iterable[Entry]) -> Path:
        """`predictions/fold_0`; or `fold_0.2` and so on, if somebody's corrections of these images lie there."""
        own = self.scores_output(fold)
        stems = {file_stem(entry.slide_id) for entry in entries}

        def is_free(folder: Path) -> bool:
            names = [f"predictions/{folder.name}/{path.name}" for path in folder.glob("*")]
            taken = [Path(name).name.split(".") for name in own.users_files(names)]
            return not any(".".join(parts[:end]) in stems for parts in taken for end in range(1, len(parts)))

        names = (fold.name if number == 1 else f"{fold.name}.{number}" for number in count(1))
        return next(filter(is_free, (self.path / "predictions" / name for name in names)))

    def manifest(self, fold: Fold) -> Path:
        """Beside the whole run's, so that their relative paths are the same."""
        return self.path / "predictions" / f"{fold.name}.csv"

    def overlay(self, fold: Fold, entry: Entry) -> Path:
        return self.path / "overlays" / fold.name / f"{file_stem(entry.slide_id)}.jpg"

    def tallies(self, fold: Fold) -> Path:
        return self.path / "tallies" / f"{fold.name}.npz"


@contextmanager
def claim_run_folder(path: Path, record: dict[str, Any], overwrite: bool) -> Iterator[RunFolder]:
    """Resume the run in `path` if its fingerprint is the same, or else start a new one there.

    An earlier run is moved to a folder beside it or, with `overwrite`, removed. Either way the files that the user
    added or edited stay where they are.
    """
    with claim_folder(path, COMMAND):
        cancel_submitted(RunFolder(path, "").jobs)
        started = Output(path, COMMAND)
        if not started.path.exists() and _is_unhashed_run(path):
            _set_aside_unhashed_run(path)
        if not started.is_complete(record["fingerprint"]):
            _clear(path, keep=not overwrite)
            started, run_id = Output(path, COMMAND), uuid.uuid4().hex
            with staging_folder(path, COMMAND) as staged:
                write_json(staged / RECORD, {"version": FORMAT_VERSION, "id": run_id, **record})
                started.commit(staged, record["fingerprint"], run_id)
        yield RunFolder(path, started.record["row"])


def _clear(path: Path, keep: bool) -> None:
    # The run's own record goes last, so that a kill meanwhile leaves a folder that is still known.
    started = Output(path, COMMAND)
    parts = sorted(Output.parts(path, COMMAND), key=lambda part: "metrics.json" not in part.files)
    outputs = [*parts, started]
    # Only corrected predictions can be worked round. Refuse other edits before anything has been removed.
    for output in outputs:
        output.refuse_users_files(name for name in output.files if not _is_prediction(name))
    recorded = {name for output in outputs for name in output.files}
    started.refuse_users_files(set(TOP_FILES) - recorded)
    # At the same depth, so that the relative paths in its predictions' manifest still hold.
    aside = earlier_name(path.resolve()) if keep and started.path.exists() else None
    if aside and (path / CHECKPOINTS).exists():
        shutil.move(path / CHECKPOINTS, aside / CHECKPOINTS)
    remove(path / CHECKPOINTS)
    for output in outputs:
        output.remove(aside)
    if aside:
        say(f"{path} held a run of other data or settings, which is now in {aside}")


def _is_prediction(name: str) -> bool:
    return name.startswith("predictions/") and name.count("/") == 2


def _is_unhashed_run(path: Path) -> bool:
    """Whether the folder has a run of Lobule 0.3, which kept no hashes of its files."""
    try:
        stored = json.loads((path / RECORD).read_bytes())
        refuse_newer(path / RECORD, stored["version"], FORMAT_VERSION)
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return "fingerprint" in stored


def _set_aside_unhashed_run(path: Path) -> None:
    """Any of its files may have been edited, so none is deleted, even with `overwrite`."""
    aside = earlier_name(path.resolve())
    moving = [file for pattern in UNHASHED_FILES for file in sorted(path.glob(pattern))]
    staying = {file for name in ("figures", "tables", "predictions") for file in (path / name).rglob("*")}
    try:
        for file in staying.difference(moving):
            copy_file(file, aside / file.relative_to(path))
        write_text(path / f"{UNHASHED_MARK}{COMMAND}", "figures\ntables")
        for file in moving:
            (aside / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, aside / file.relative_to(path))
    except PermissionError as error:
        raise UserError(
            f"out: the run in {path} can't be moved to {aside}. Choose another folder."
        ) from error
    say(f"{path} held a run of an earlier Lobule, which is now in {aside}")
