"""The learner for tabular models: a scikit-learn classifier on rows of measurements. It needs no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.splits import Fold
from lobule.errors import UserError, listed
from lobule.evaluation import Scorer, Tallies
from lobule.files import digest
from lobule.inference.card import fingerprints
from lobule.jobs import settled
from lobule.jobs.worker import starts_quickly
from lobule.report.document import TABLES, Section
from lobule.report.glossary import optimism
from lobule.report.methods import tabular_methods_text
from lobule.report.results import Page, write_results
from lobule.report.run import folds_section
from lobule.report.sections import reproduction_section, sealed_set_sentence
from lobule.settings import Device, Launcher, Settings
from lobule.settings.training import LauncherName
from lobule.settings_text import plain
from lobule.study import tracking_root
from lobule.tables import write_table
from lobule.tabular.model import TabularCard, TabularModel, build_estimator
from lobule.tracking.runs import code_tags
from lobule.training.learner import Learner, OnRound, RunResults, chosen_folds
from lobule.training.run_folder import RunFolder
from lobule.training.tabular_data import TabularData, TabularScoring

# The other settings are the networks', and would only clutter MLflow.
PARAMETERS = ("table", "cohort", "out", "target", "seed", "folds", "repeats", "split_by", "split_seed")
JOB_BYTES = 1e9
# A few fits take less time than a new process needs for its imports.
FEWEST_JOBS_FOR_NEW_PROCESSES = 10


class TableLearner(Learner[TabularModel]):
    """Fits the estimator in `settings.model.network` to a table that `prepare_table` has read and split."""

    predictions_table = "out_of_fold"

    def __init__(self, data: TabularData, settings: Settings) -> None:
        self.data, self.settings, self.inventory, self.split = data, settings, data.inventory, data.split
        self.patients, self.classes = set(data.ids["patient_id"]), data.classes
        self.scoring = TabularScoring(data.classes)
        self.headline = self.scoring.headline
        self.folds = chosen_folds(data.folds(), settings.only_fold)
        if poor := [fold.name for fold in self.folds if self.count_classes(fold.training) < 2]:
            raise UserError(
                f"The patients that {listed(poor)} would train on have fewer than two classes of {data.target}. "
                "Label more patients, or raise `folds`."
            )
        self.record = self._record()

    @property
    def scorer(self) -> Scorer:
        return self.scoring.scorer

    @property
    def parameters(self) -> dict[str, Any]:
        model = {"name": self.settings.model.name, "task": "tabular", "network": self.settings.model.network}
        given = {key: value for key, value in plain(self.settings).items() if key in PARAMETERS}
        return given | {"model": model, "plan": self.record["plan"]}

    def check(self) -> None:
        build_estimator(self.settings.model.network, self.settings.seed)

    def count_classes(self, patients: Iterable[str]) -> int:
        return self.data.labels[self.data.rows_of(tuple(patients))].nunique()

    def launcher(self, jobs: int) -> Launcher:
        launcher = self.settings.launcher
        if (
            launcher.name == LauncherName.local
            and jobs < FEWEST_JOBS_FOR_NEW_PROCESSES
            and not starts_quickly()
        ):
            launcher = replace(launcher, jobs=launcher.jobs or 1)
        return settled(launcher, jobs, Device.cpu, JOB_BYTES)

    def describe(self, launcher: Launcher, jobs: int) -> str:
        data = self.data
        return (
            f"Table    {len(data.ids)} rows of {len(self.patients)} patients"
            f"{' (synthetic)' if data.inventory.synthetic else ''}; {data.values.shape[1]} features; "
            f"{data.target} is {listed(data.classes)}"
        )

    def fit(self, fold: Fold, work: Path, on_round: OnRound) -> TabularModel:
        return self._fit(fold)

    def score(self, fold: Fold, fitted: TabularModel, scratch: Path) -> Tallies:
        return self._predict(fold, fitted)[1]

    def score_saved(self, fold: Fold, fitted: TabularModel | None, run: RunFolder, staged: Path) -> Tallies:
        # The file may hold a class of the user's own, which only they can declare safe to load. A fit is repeatable.
        rows, tallies = self._predict(fold, fitted or self._fit(fold))
        write_table(run.staged(run.manifest(fold), staged), rows)
        return tallies

    def truths(self, patients: Sequence[str]) -> dict[str, str]:
        """Features are left out, so that runs on other measurements of the same rows can be paired."""
        rows = self.data.ids.assign(label=[self.classes[index] for index in self.data.labels])
        return {
            str(patient): digest(sorted(theirs.drop(columns="patient_id").to_numpy().tolist()))
            for patient, theirs in rows[rows["patient_id"].isin(patients)].groupby("patient_id")
        }

    def write_report(self, staged: Path, results: RunResults) -> None:
        data, record = self.data, self.record
        methods = tabular_methods_text(self.settings, self.split, record, len(results.patients))
        sections = [
            self._inputs_section(),
            Section("Methods", f"{methods}\n\n{record.get('tuning', '')}"),
            reproduction_section(record, "table"),
            folds_section(results, results.by_fold),
            Section("All settings", code=results.experiment, folded=True),
        ]
        sealed = len(self.split.repeats[0]) - len(self.split.development)
        context = (
            f"The model predicts {data.target} ({', '.join(data.classes)}) for {len(data.ids)} rows, each by a model "
            f"that was not trained on its patient. {sealed_set_sentence(sealed, results.test_scorings)}"
        )
        title = f"{self.settings.model.name} on {self.split.cohort_name}"
        warnings = [optimism("this run", results.tuned_on)] if results.tuned_on else []
        write_results(staged, results, Page(title, context, sections, warnings=warnings))

    def _record(self) -> dict[str, Any]:
        data, settings = self.data, self.settings
        rows = pd.concat([data.ids, data.values, data.labels], axis="columns").to_csv(index=False)
        tags = code_tags(tracking_root()) | {"version.scikit-learn": version("scikit-learn")}
        tags |= {"data_hash": digest(rows), "split_hash": data.split.fingerprint, "task": "tabular"}
        tags |= {"synthetic": str(data.inventory.synthetic).lower()}
        plan = {
            "task": "tabular",
            "target": data.target,
            "classes": data.classes,
            "features": list(data.values),
        }
        decisive = [
            tags[name] for name in ("data_hash", "split_hash", "version.lobule", "version.scikit-learn")
        ]
        chosen = [settings.model.name, settings.model.network, settings.seed, settings.only_fold]
        return {"fingerprint": digest(decisive, chosen, plan), "plan": plan, "tags": tags}

    def _fit(self, fold: Fold) -> TabularModel:
        data, model, rows = self.data, self.settings.model, self.data.rows_of(fold.training)
        seen = fingerprints(data.inventory, data.split.cohort_id, set(data.ids.loc[rows, "patient_id"]))
        card = TabularCard(model.name, data.target, list(data.values), data.classes, seen)
        estimator = build_estimator(model.network, self.settings.seed)
        return TabularModel.fit(card, estimator, data.values.loc[rows], data.labels[rows].to_numpy())

    def _predict(self, fold: Fold, model: TabularModel) -> tuple[pd.DataFrame, Tallies]:
        """The held-out rows with their predictions, and their tallies."""
        data, rows = self.data, self.data.rows_of(fold.held_out)
        ids, predicted = data.ids.loc[rows].assign(fold=fold.label), model.predict(data.values.loc[rows])
        return self.scoring.score(fold.name, ids, data.labels[rows], predicted)

    def _inputs_section(self) -> Section:
        columns = [(name, "feature", missing) for name, missing in self.data.values.isna().sum().items()]
        unused = [(name, f"not used: {reason}", None) for name, reason in self.data.unused.items()]
        table = pd.DataFrame([*unused, *columns], columns=["column", "role", "missing"]).astype(
            {"missing": "Int64"}
        )
        flow = pd.DataFrame(self.data.flow.items(), columns=["rows", "count"])
        return Section("Rows and features", tables={f"{TABLES}/rows": flow, f"{TABLES}/features": table})
