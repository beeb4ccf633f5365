"""One search: its space, its metric, its folds, its budget, and the folder that it keeps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.evaluation.estimates import is_better_lower
from lobule.files import digest, remove, write_json, write_text
from lobule.outputs import RECORDS, UNHASHED_MARK, Output, staging_folder
from lobule.settings import Settings
from lobule.settings.tuning import Range, TuneSettings
from lobule.settings_text import flattened, plain
from lobule.study import study_root
from lobule.tasks import task_specs
from lobule.training.learner import Learner
from lobule.training.tuning.storage import JOURNAL, explained, open_storage

# The space that a search covers, and the settings at a point of it.

Space = dict[str, Range]
Values = Mapping[str, Any]


def space_of(settings: TuneSettings) -> Space:
    """The range of each setting that is searched."""
    defaults, model = flattened(plain(settings.training)), settings.model
    given = {key: value for key, value in flattened(settings.search).items() if value is not None}
    if model.network.get("frozen") is True:
        # Each augmentation would have its own features computed and stored.
        given = {key: value for key, value in given.items() if not key.startswith("augment.")}
    if not task_specs(model.task)[0].has_network and (
        idle := [key for key in given if not key.startswith("model.network.")]
    ):
        raise UserError(
            f"search.{idle[0]} means nothing to a tabular model. Search model.network's settings."
        )
    if not given:
        raise UserError(
            f"Nothing is left to search for {model.name}. Fix fewer settings, or give ranges in "
            f"conf/search/model/{model.name}.yaml or as in 'search.model.network.NAME=1 to 10'."
        )
    return {key: Range.parse(key, given[key], defaults.get(key)) for key in sorted(given)}


def defaults_in(space: Space, settings: Settings) -> dict[str, Any]:
    """The first trial leaves the other settings alone, so it is the defaults even where they lie outside."""
    defaults = flattened(plain(settings))
    return {key: defaults[key] for key in space if key in defaults and defaults[key] in space[key]}


def with_values(settings: Settings, values: Values) -> Settings:
    """The settings at one point of the space."""
    config = OmegaConf.structured(settings)
    for key, value in values.items():
        try:
            OmegaConf.update(config, key, value)
        except OmegaConfBaseException as error:
            raise UserError(
                f"search.{key}: {str(error).splitlines()[0]}. Correct its name or range."
            ) from error
    changed: Any = OmegaConf.to_object(config)
    return changed


def values_text(values: Values) -> str:
    """A trial's values, written as overrides."""
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={'null' if value is None else value}"
        for key, value in values.items()
    )


# Which metric a search optimises.

NO_AUC = "AUC is computed within folds, and no fold holds out more than one class"


def chosen_metric(learner: Learner, settings: TuneSettings) -> str:
    """The metric that the search optimises: the user's, or the task's main one that these folds define."""
    headline = learner.headline
    metric = settings.metric or headline[0]
    name, _, label = metric.partition("/")
    of_classes = {*headline, *(each.removesuffix("_macro") for each in headline), "precision", "recall"}
    if metric not in headline and not (name in of_classes and label in learner.classes):
        raise UserError(
            f"metric: there is no '{metric}'. Choose from {listed(headline)}, or a class's, as NAME/CLASS."
        )
    # Only a classifier's main metric is AUC. A segmentation's ranks pixels against the background.
    if name != "auc" or headline[0] != "auc" or _has_mixed_fold(learner):
        return metric
    if not settings.metric:
        say(f"Metric   {headline[1]}, since {NO_AUC}")
        return headline[1]
    # A nested search deals folds of its own.
    if not settings.nested:
        raise UserError(
            f"metric={metric}: {NO_AUC}. Choose from {listed(headline[1:])}, or use larger folds."
        )
    return metric


def _has_mixed_fold(learner: Learner) -> bool:
    return any(learner.count_classes(fold.held_out) > 1 for fold in learner.folds)


# One search: what it scores, on which folds, within what budget, and the folder that it keeps.

FORMAT_VERSION = 1
RECORD, BEST, RUNNING, JOBS = "search.json", "best.yaml", ".running", ".jobs"
COMMAND = "tune"
RESULTS = (BEST, "report.html", "trials.csv", "settings.csv")
# Progress counts twelfths of a fold. The worse half stops at 3, 6, 12, 24, 48 and so on.
PARTS, FIRST_CHECK = 12, 3


@dataclass(frozen=True)
class Search:
    """One search: what it scores, on which folds and within what budget.

    It is sent to the workers, so it holds no password.
    """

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
