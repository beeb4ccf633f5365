"""Tabular models as a problem to search."""

from collections.abc import Sequence
from pathlib import Path

from lobule.cohort.splits import Fold
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.jobs import settled
from lobule.settings import Device, Launcher, Settings
from lobule.tabular.estimator import build_estimator
from lobule.training.tabular import open_table, tabular_folds, tabular_record
from lobule.training.tabular_fold import TabularFold
from lobule.training.tabular_results import RESULTS, write_tabular_results
from lobule.training.tabular_scoring import TabularScoring
from lobule.training.tuning.problem import NestedRun, Watcher
from lobule.training.tuning.space import Space

JOB_BYTES = 1e9


class TableProblem:
    results: tuple[str, ...] = RESULTS

    def __init__(self, settings: Settings) -> None:
        data, settings = open_table(settings)
        self.data, self.settings, self.inventory, self.split = data, settings, data.inventory, data.split
        self.folds = [fold for fold in tabular_folds(data, settings) if fold.held_out]
        self.labelled = set(data.ids["patient_id"])
        self.classes: Sequence[str] = data.classes
        self.headline, self.record = TabularScoring(data.classes).headline, tabular_record(data, settings)

    @property
    def scorer(self) -> Scorer:
        return TabularScoring(self.classes).scorer

    def check(self, settings: Settings) -> None:
        build_estimator(settings.model.network, settings.seed)

    def count_classes(self, patients: tuple[str, ...]) -> int:
        return self.data.labels[self.data.rows_of(patients)].nunique()

    def launcher(self, trials: int, space: Space) -> Launcher:
        return settled(self.settings.launcher, trials, Device.cpu, JOB_BYTES)

    def steps(self, settings: Settings, folds: Sequence[Fold]) -> int:
        return 0

    def tally(
        self, settings: Settings, folds: Sequence[Fold], fold: Fold, scratch: Path, watch: Watcher | None
    ) -> Tallies:
        training = TabularFold(self.data, fold, settings)
        return training.score(training.fit())[1]

    def complete(self, run: NestedRun) -> dict[str, Estimate]:
        for fold, settings in run.winners.items():
            TabularFold(self.data, fold, settings).complete(
                run.folder, run.tracker, run.parent, run.record["tags"]
            )
        return write_tabular_results(self.data, self.folds, run.folder, run.settings)
