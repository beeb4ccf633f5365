"""Tabular models as a problem to search."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lobule.cohort.splits import Fold
from lobule.digests import digest
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.jobs import settled
from lobule.settings import Device, Launcher, Settings
from lobule.tabular.estimator import build_estimator
from lobule.tabular.model import TabularModel
from lobule.training.tabular import (
    run_tabular_fold,
    tabular_card,
    tabular_folds,
    tabular_record,
    tabular_sources,
)
from lobule.training.tabular_data import prepare_table
from lobule.training.tabular_results import RESULTS, write_tabular_results
from lobule.training.tabular_scoring import TabularScoring
from lobule.training.tuning.problem import NestedRun, Watcher

JOB_BYTES = 1e9


class TableProblem:
    results: tuple[str, ...] = RESULTS

    def __init__(self, settings: Settings) -> None:
        table, manifest = tabular_sources(settings)
        # The demo brings its own table of patients, which has their risk.
        if manifest and not (settings.table or settings.patients):
            settings = replace(settings, patients=str(manifest.with_name("patients.csv")))
        self.data = data = prepare_table(table, manifest, settings)
        self.settings, self.inventory, self.split = settings, data.inventory, data.split
        self.folds = [fold for fold in tabular_folds(data, settings) if fold.held_out]
        self.labelled = set(data.ids["patient_id"])
        self.classes: Sequence[str] = data.classes
        self.headline, self.record = TabularScoring(data.classes).headline, tabular_record(data, settings)

    @property
    def scorer(self) -> Scorer:
        return TabularScoring(self.classes).scorer

    def check(self, settings: Settings) -> None:
        build_estimator(settings.model.network, settings.seed)

    def launcher(self, trials: int) -> Launcher:
        return settled(self.settings.launcher, trials, Device.cpu, JOB_BYTES)

    def steps(self, settings: Settings, folds: Sequence[Fold]) -> int:
        return 0

    def tally(
        self, settings: Settings, folds: Sequence[Fold], fold: Fold, scratch: Path, watch: Watcher | None
    ) -> Tallies:
        data, estimator = self.data, build_estimator(settings.model.network, settings.seed)
        training, held_out = data.rows_of(fold.training), data.rows_of(fold.held_out)
        card, labels = tabular_card(data, fold, settings), data.labels[training].to_numpy()
        model = TabularModel.fit(card, estimator, data.values.loc[training], labels)
        predicted, scoring = model.predict(data.values.loc[held_out]), TabularScoring(data.classes)
        return scoring.score(fold.name, data.ids.loc[held_out], data.labels[held_out], predicted)[1]

    def complete(self, run: NestedRun) -> dict[str, Estimate]:
        for fold, settings in run.winners.items():
            key, estimator = (
                digest(run.folder.id, fold.name),
                build_estimator(settings.model.network, settings.seed),
            )
            with run.tracker.run(key, fold.name, run.record["tags"], run.parent) as child:
                child.log_params({"model.name": settings.model.name, "fold": fold.name})
                run_tabular_fold(
                    self.data, fold, tabular_card(self.data, fold, settings), estimator, run.folder, child
                )
        return write_tabular_results(self.data, self.folds, run.folder, run.settings)
