"""One search: what it scores, on which folds, within what budget, and the folder that it keeps."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import FileLock

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.digests import digest
from lobule.errors import UserError, refuse_newer
from lobule.evaluation.estimates import is_better_lower
from lobule.files import remove, write_json
from lobule.settings.tuning import TuneSettings
from lobule.study import study_root
from lobule.training.tuning.metric import chosen_metric
from lobule.training.tuning.problem import Problem
from lobule.training.tuning.space import Space, space_of, with_values
from lobule.training.tuning.storage import JOURNAL, explained, open_storage

FORMAT_VERSION = 1
RECORD, BEST, RUNNING, JOBS = "search.json", "best.yaml", "running", "jobs"
RESULTS = (BEST, "report.html", "trials.csv", "settings.csv", "figures")
# Progress counts twelfths of a fold. The worse half stops at 3, 6, 12, 24, 48 and so on.
PARTS, FIRST_CHECK = 12, 3


@dataclass(frozen=True)
class Search:
    """It travels to the workers, so it holds no password."""

    problem: Problem
    folds: list[Fold]
    space: Space
    metric: str
    prune: bool
    trials: int | None
    minutes: float | None
    in_database: bool
    within: str = ""
    """The outer fold, for a search of nested cross-validation."""
    out: str | None = None

    @classmethod
    def of(cls, problem: Problem, settings: TuneSettings, in_database: bool) -> "Search":
        space = space_of(settings)
        problem.check(with_values(problem.settings, {key: span.ends[0] for key, span in space.items()}))
        return cls(
            problem,
            problem.folds,
            space,
            chosen_metric(problem, settings),
            settings.prune,
            settings.trials,
            settings.minutes,
            in_database,
            out=settings.out and str(Path(settings.out).absolute()),
        )

    @property
    def fingerprint(self) -> str:
        """Without the budget, so that a larger one carries on."""
        space, folds = {key: vars(span) for key, span in self.space.items()}, list(map(vars, self.folds))
        return digest(self.problem.record["fingerprint"], space, folds, self.metric, self.prune)

    @property
    def name(self) -> str:
        parts = "tune", file_stem(self.problem.settings.model.name), self.within, self.fingerprint[:8]
        return "-".join(filter(None, parts))

    @property
    def folder(self) -> Path:
        return Path(self.out or study_root() / "runs" / self.problem.split.cohort_name / self.name)

    @property
    def patients(self) -> set[str]:
        return {p for fold in self.folds for p in (*fold.training, *fold.held_out)} & self.problem.labelled

    @property
    def sign(self) -> int:
        return -1 if is_better_lower(self.metric) else 1

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For what only one of the folder's commands and workers may do at a time."""
        with explained(), FileLock(self.folder / ".lock"):
            yield

    @property
    def checks_within_folds(self) -> bool:
        """Only a network is watched as it trains, and only by its task's main metric."""
        return self.problem.settings.model.task != "tabular" and self.metric == self.problem.headline[0]

    def open(self) -> optuna.Study:
        with self.turn():
            return optuna.create_study(
                storage=open_storage(self.folder, self.in_database),
                study_name=f"{self.problem.split.cohort_name}/{self.name}",
                direction="maximize" if self.sign > 0 else "minimize",
                pruner=optuna.pruners.SuccessiveHalvingPruner(
                    FIRST_CHECK if self.checks_within_folds else PARTS, reduction_factor=2
                ),
                load_if_exists=True,
            )

    def claim_folder(self) -> None:
        folder, record = self.folder, self.folder / RECORD
        own = [folder / name for name in (*RESULTS, JOURNAL, RUNNING, JOBS)]
        if folder.is_file() or (any(path.exists() for path in own) and not record.exists()):
            raise UserError(f"out: {folder} holds files that aren't a search's. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with self.turn():
            if record.exists():
                earlier = json.loads(record.read_bytes())
                refuse_newer(record, earlier["version"], FORMAT_VERSION)
                if earlier["fingerprint"] == self.fingerprint:
                    return
                if not self.problem.settings.overwrite:
                    raise UserError(
                        f"out: {folder} holds a search of other data, settings or ranges, whose scores can't be "
                        "ranked with these. Choose another folder, or replace it with overwrite=true."
                    )
            for path in own:
                remove(path)
            space = {key: str(span) for key, span in self.space.items()}
            write_json(record, {"version": FORMAT_VERSION, "fingerprint": self.fingerprint, "space": space})
