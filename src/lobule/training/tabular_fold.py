"""One fold of a tabular model: fitted, scored, saved and tracked."""

from dataclasses import dataclass

import pandas as pd

from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.digests import digest
from lobule.evaluation import Tallies, estimate
from lobule.inference.card import fingerprints
from lobule.settings import Settings
from lobule.tables import write_table
from lobule.tabular.estimator import build_estimator
from lobule.tabular.model import TabularCard, TabularModel
from lobule.tracking import TrackedRun, Tracker
from lobule.training.run_folder import RunFolder
from lobule.training.tabular_data import TabularData
from lobule.training.tabular_scoring import TabularScoring


@dataclass(frozen=True)
class TabularFold:
    data: TabularData
    fold: Fold
    settings: Settings

    def fit(self) -> TabularModel:
        data, model = self.data, self.settings.model
        rows = data.rows_of(self.fold.training)
        seen = fingerprints(data.inventory, data.split.cohort_id, set(data.ids.loc[rows, "patient_id"]))
        card = TabularCard(model.name, data.target, list(data.values), data.classes, seen)
        estimator = build_estimator(model.network, self.settings.seed)
        return TabularModel.fit(card, estimator, data.values.loc[rows], data.labels[rows].to_numpy())

    def score(self, model: TabularModel) -> tuple[pd.DataFrame, Tallies]:
        """The held-out rows with their predictions, and their tallies."""
        data, rows = self.data, self.data.rows_of(self.fold.held_out)
        ids, predicted = data.ids.loc[rows].assign(fold=self.fold.label), model.predict(data.values.loc[rows])
        return TabularScoring(data.classes).score(self.fold.name, ids, data.labels[rows], predicted)

    def complete(self, folder: RunFolder, tracker: Tracker, parent: TrackedRun, tags: dict[str, str]) -> None:
        fold, key = self.fold, digest(folder.id, self.fold.name)
        if folder.is_done(fold) and tracker.is_finished(key):
            say(f"{fold.name}   finished earlier")
            return
        with tracker.run(key, fold.name, tags, parent) as child:
            child.log_params({"model.name": self.settings.model.name, "fold": fold.name})
            model = self.fit()
            if not folder.model(fold).exists():
                model.save(folder.model(fold))
            child.log_artifact(folder.model(fold), "model")
            if not fold.held_out:
                say(f"{fold.name}   fitted on all patients outside the test set, and not scored")
                return
            rows, tallies = self.score(model)
            write_table(folder.manifest(fold), rows)
            tallies.save(folder.tallies(fold))
            metrics = estimate(tallies, TabularScoring(self.data.classes).scorer)
            child.log_metrics({name: metric.value for name, metric in metrics.items()})
            say(f"{fold.name}   accuracy {metrics['accuracy'].text}")
