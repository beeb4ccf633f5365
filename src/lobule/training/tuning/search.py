"""One search: what it scores, on which folds, within what budget, and the folder that it keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import FileLock

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.digests import digest
from lobule.errors import UserError
from lobule.evaluation.estimates import is_better_lower
from lobule.files import remove, write_json, write_text
from lobule.outputs import RECORDS, UNHASHED_MARK, Output, staging_folder
from lobule.settings.tuning import TuneSettings
from lobule.study import study_root
from lobule.training.learner import Learner
from lobule.training.tuning.metric import chosen_metric
from lobule.training.tuning.space import Space, space_of, with_values
from lobule.training.tuning.storage import JOURNAL, explained, open_storage

FORMAT_VERSION = 1
RECORD, BEST, RUNNING, JOBS = "search.json", "best.yaml", ".running", ".jobs"
COMMAND = "tune"
RESULTS = (BEST, "report.html", "trials.csv", "settings.csv")
# Progress counts twelfths of a fold. The worse half stops at 3, 6, 12, 24, 48 and so on.
PARTS, FIRST_CHECK = 12, 3


@dataclass(frozen=True)
class Search:
    """It travels to the workers, so it holds no password."""

    learner: Learner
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
    def of(cls, learner: Learner, settings: TuneSettings, in_database: bool) -> "Search":
        space = space_of(settings)
        lowest = {key: span.ends[0] for key, span in space.items()}
        learner.with_settings(with_values(learner.settings, lowest)).check()
        return cls(
            learner,
            learner.folds,
            space,
            chosen_metric(learner, settings),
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
        return digest(self.learner.record["fingerprint"], space, folds, self.metric, self.prune)

    @property
    def name(self) -> str:
        parts = "tune", file_stem(self.learner.settings.model.name), self.within, self.fingerprint[:8]
        return "-".join(filter(None, parts))

    @property
    def folder(self) -> Path:
        return Path(self.out or study_root() / "runs" / self.learner.split.cohort_name / self.name)

    @property
    def patients(self) -> set[str]:
        return {p for fold in self.folds for p in (*fold.training, *fold.held_out)} & self.learner.patients

    @property
    def sign(self) -> int:
        return -1 if is_better_lower(self.metric) else 1

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For what only one of the folder's commands and workers may do at a time."""
        with explained(), FileLock(self.folder / RECORDS / f"{COMMAND}.lock"):
            yield

    @property
    def checks_within_folds(self) -> bool:
        """Only a network is watched as it trains, and only by its task's main metric."""
        return self.learner.trains_in_rounds and self.metric == self.learner.headline[0]

    def open(self) -> optuna.Study:
        with self.turn():
            return optuna.create_study(
                storage=open_storage(self.folder, self.in_database),
                study_name=f"{self.learner.split.cohort_name}/{self.name}",
                direction="maximize" if self.sign > 0 else "minimize",
                pruner=optuna.pruners.SuccessiveHalvingPruner(
                    FIRST_CHECK if self.checks_within_folds else PARTS, reduction_factor=2
                ),
                load_if_exists=True,
            )

    @property
    def results(self) -> Output:
        """`best.yaml`, and the page with its tables and figures."""
        return Output(self.folder, COMMAND, "results")

    def claim_folder(self) -> None:
        """Join the search that the folder has, or start one there. Several commands may work on it at once."""
        folder, record = self.folder, self.folder / RECORD
        if folder.is_file() or ((folder / JOURNAL).exists() and not record.exists()):
            raise UserError(f"out: {folder} holds files that aren't a search's. Choose another folder.")
        (folder / RECORDS).mkdir(parents=True, exist_ok=True)
        with self.turn():
            started = Output(folder, COMMAND)
            if started.is_complete(self.fingerprint):
                return
            if record.exists() and not self.learner.settings.overwrite:
                raise UserError(
                    f"out: {folder} holds a search of other data, settings or ranges, whose scores can't be "
                    "ranked with these. Choose another folder, or replace it with overwrite=true."
                )
            if record.exists() and not started.path.exists():
                # A search of Lobule 0.3, which kept no hashes of its files.
                write_text(folder / f"{UNHASHED_MARK}{COMMAND}", "\n".join([RECORD, *RESULTS, "figures"]))
            started.refuse_users_files([RECORD])
            self.results.refuse_users_files({*RESULTS, *self.results.files})
            self.results.remove()
            # The journal stays. It is only ever appended to, and each search in it has a name of its own.
            for scratch in (RUNNING, JOBS):
                remove(folder / scratch)
            with staging_folder(folder, COMMAND) as staged:
                space = {key: str(span) for key, span in self.space.items()}
                stored = {"version": FORMAT_VERSION, "fingerprint": self.fingerprint, "space": space}
                write_json(staged / RECORD, stored)
                started.commit(staged, self.fingerprint)
