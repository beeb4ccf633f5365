"""The learner for tabular models: a scikit-learn estimator on rows of measurements. It needs no torch."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lobule.cohort.splits import Fold
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.evaluation.chance import permutation_p
from lobule.evaluation.metrics import mean_of_defined
from lobule.files import digest
from lobule.inference.card import fingerprints
from lobule.jobs import settled
from lobule.jobs.worker import starts_quickly
from lobule.report.document import TABLES, Section
from lobule.report.glossary import counted, optimism
from lobule.report.methods import metrics_sentence, network_options, split_sentence
from lobule.report.outcome import drop_outcomes, outcome_findings
from lobule.report.results import Page, write_results
from lobule.report.run import folds_section
from lobule.report.sections import (
    Step,
    patient_variables,
    patients_section,
    reproduction_section,
    sealed_set_sentence,
)
from lobule.settings import Device, Launcher, Settings
from lobule.settings.training import LauncherName
from lobule.settings_text import plain
from lobule.study import tracking_root
from lobule.tables import write_table
from lobule.tabular.model import TabularCard, TabularModel, build_estimator, feature_matrix
from lobule.tasks.outcome.targets import Target
from lobule.tracking.runs import code_tags
from lobule.training.learner import Learner, OnRound, RunResults
from lobule.training.outcome_columns import IDS
from lobule.training.run_folder import RunFolder
from lobule.training.tabular_data import TabularData

JOB_BYTES = 1e9
# A few fits take less time than a new process needs for its imports.
FEWEST_JOBS_FOR_NEW_PROCESSES = 10
TEXT_COLUMNS = (*IDS, "fold", "label", "risk_group")


class TableLearner(Learner[Any]):
    """Fits the estimator in `settings.model.network` to a table that `prepare_table` has read and split."""

    predictions_table = "out_of_fold"
    task = "tabular"
    unit = "row"
    """What a patient may have several of."""
    shown_settings: tuple[str, ...] = ("seed", "only_fold", "train_fraction")
    """Those that decide a fit. MLflow shows them and a few others, since the rest are for networks of pixels."""

    def __init__(self, data: TabularData, settings: Settings) -> None:
        self.data, self.settings, self.inventory, self.split = data, settings, data.inventory, data.split
        self.patients, self.target = set(data.rows["patient_id"]), data.target
        self.classes, self.headline = self.target.classes, self.target.headline
        self.choose_folds(data.folds())
        if poor := [fold.name for fold in self.folds if self.count_classes(fold.training) < 2]:
            raise UserError(
                f"The patients that {listed(poor)} would train on have no two outcomes of {self.target.name} to tell "
                "apart, such as two classes, or an event and a longer follow-up. "
                "Add patients, or raise `folds` or any `train_fraction`."
            )
        self.record = self._record()

    @property
    def scorer(self) -> Scorer:
        return self.target.scorer

    @property
    def parameters(self) -> dict[str, Any]:
        settings = plain(self.settings)
        names = (
            "table",
            "cohort",
            "out",
            "target",
            "folds",
            "repeats",
            "split_by",
            "split_seed",
            *self.shown_settings,
        )
        model = {key: settings["model"][key] for key in ("name", "task", "network")}
        return {name: settings[name] for name in names} | {"model": model, "plan": self.record["plan"]}

    def check(self) -> None:
        self._estimator()

    def count_classes(self, patients: Iterable[str]) -> int:
        return self.target.variety(self.data.rows_of(patients))

    def outcomes(self, patients: Iterable[str]) -> Mapping[str, Hashable]:
        rows = self.data.rows_of(patients)
        kinds = rows.reindex(columns=["label", "event"]).astype(str).fillna("").sum(axis=1)
        return kinds.groupby(rows["patient_id"]).agg(frozenset).to_dict()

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
        features = counted(self.data.features.values.shape[1], "feature")
        return f"Table    {len(self.data.rows)} rows of {self._who()}; from {features}, it predicts {self.target.aim}"

    def fit(self, fold: Fold, work: Path, on_round: OnRound) -> Any:
        rows = self.data.rows_of(fold.training)
        return self.fit_rows(self._estimator(), rows, self.data.features.values.loc[rows.index])

    def fit_rows(self, estimator: Any, rows: pd.DataFrame, values: pd.DataFrame) -> TabularModel:
        """Fit an estimator to these training rows, and beside it a linear model of the covariates alone."""
        truth, covariates = self.target.encode(rows), self.data.features.covariates
        seen = fingerprints(self.inventory, self.split.cohort_id, set(rows["patient_id"]))
        model = TabularModel.fit(replace(self._card(values), seen=seen), estimator, values, truth)
        if not covariates:
            return model
        alone = TabularModel.fit(
            self._card(covariates), self.target.linear_model(len(covariates)), values, truth
        )
        return replace(model, clinical=alone)

    def predict(
        self, model: Any, rows: pd.DataFrame, keep_in: tuple[Path, Fold] | None = None
    ) -> pd.DataFrame:
        """A fitted model's columns for these rows. Any further files go into the folder of `keep_in`."""
        return model.predict(self.data.features.values.loc[rows.index])

    def score(self, fold: Fold, fitted: Any, scratch: Path) -> Tallies:
        rows = self.data.rows_of(fold.held_out)
        return self.target.tallies(fold.name, rows.join(self.predict(fitted, rows)))

    def score_saved(self, fold: Fold, fitted: Any, run: RunFolder, staged: Path) -> Tallies:
        rows = self.data.rows_of(fold.held_out)
        rows = rows.join(self.predict(self.saved(fold, fitted, run), rows, (staged, fold)))
        rows.insert(len(rows.columns.intersection(IDS)), "fold", fold.label)
        write_table(run.staged(run.manifest(fold), staged), rows)
        return self.target.tallies(fold.name, rows)

    def saved(self, fold: Fold, fitted: Any, run: RunFolder) -> Any:
        """The model that a run has saved for a fold."""
        # The file may hold a class of the user's own, which only they can declare safe to load. A fit is repeatable.
        return fitted or self.fit(fold, run.work(fold), lambda _: None)

    def truths(self, patients: Sequence[str]) -> dict[str, str]:
        return outcome_fingerprints(self.data.rows_of(patients))

    def write_report(self, staged: Path, results: RunResults) -> None:
        record, target = self.record, self.target
        rows = pd.concat(
            (table for fold, table in results.predictions.items() if not fold.repeat), ignore_index=True
        )
        is_text = [*TEXT_COLUMNS, *(["predicted"] if target.classes else [])]
        rows = rows.replace("", None).astype(
            {name: float for name in rows if name.removeprefix("clinical_") not in is_text}
        )
        drop_outcomes(results.clinical, target)
        found = outcome_findings(target, rows, self.inventory.cohort, results.clinical)
        # Refits would not repeat a search, and so would flatter settings that were tuned on these patients.
        p_chance = None if results.tuned_on or "tuning" in record else self.chance_p()
        results.metrics.update(
            found.metrics | ({"p_chance": Estimate(p_chance, None, None)} if p_chance else {})
        )
        methods = [
            *self.model_sentences(results),
            split_sentence(self.settings, self.split, len(results.patients), f"{self.unit}s"),
            metrics_sentence(has_auc="auc" in results.metrics),
            f"The test against chance refitted the folds to outcomes that were shuffled within each, up to "
            f"{self.settings.permutations} times."
            if p_chance
            else "",
            f"The analysis used Lobule {record['tags']['version.lobule']} and scikit-learn "
            f"{record['tags']['version.scikit-learn']} with seed {self.settings.seed}.",
        ]
        variables = patient_variables(
            sorted(set(rows["patient_id"])), self.inventory.cohort, results.clinical
        )
        sections = [
            *([self._inputs_section()] if self.record["plan"]["features"] else []),
            patients_section(self._flow(rows), variables, self.unit),
            Section("Methods", f"{' '.join(filter(None, methods))}\n\n{record.get('tuning', '')}"),
            reproduction_section(record, f"{self.unit}s, outcomes"),
            folds_section(results, results.by_fold, self.curves(results)),
            Section("All settings", code=results.experiment, folded=True),
        ]
        sealed = len(self.split.repeats[0]) - len(self.split.development)
        context = (
            f"The model predicts {target.aim}. Each patient was predicted by a model that was not trained on them; "
            f"predictions/out_of_fold.csv has their scores. {sealed_set_sentence(sealed, results.test_scorings)}"
        )
        title = f"{self.settings.model.name} on {self.split.cohort_name}"
        warnings = [
            *([optimism("this run", results.tuned_on)] if results.tuned_on else []),
            *found.warnings,
            *self.cautions(),
        ]
        leading = [*found.sections, *self.pictures(results, rows)]
        page = Page(title, context, sections, leading, warnings, chance_p=p_chance)
        write_results(staged, results, page)

    def model_sentences(self, results: RunResults) -> list[str]:
        """What the methods say of the model."""
        network, features = (
            self.settings.model.network,
            counted(self.data.features.values.shape[1], "feature"),
        )
        estimator = "; ".join(
            filter(None, [network["_target_"].rpartition(".")[2], network_options(network)])
        )
        return [
            f"The model {self.settings.model.name} ({estimator}) was trained to predict {self.target.aim} "
            f"from {features}.",
            "Each fold's model was fitted on its training patients alone.",
        ]

    def cautions(self) -> list[str]:
        """Warnings about the model, for the top of the page."""
        return []

    def pictures(self, results: RunResults, rows: pd.DataFrame) -> list[Section]:
        """The page's sections of pictures. `rows` are the out-of-fold predictions."""
        return []

    def curves(self, results: RunResults) -> pd.DataFrame | None:
        """The folds' training curves, if they have any."""
        return None

    def chance_p(self) -> float | None:
        """The permutation test of the folds' score, if it was asked for and each patient has one outcome."""
        rows, folds = self.data.rows, [fold for fold in self.folds if not fold.repeat]
        patient, names = pd.factorize(rows["patient_id"])
        truth = self.target.encode(rows)
        of_patients = truth[np.unique(patient, return_index=True)[1]]
        if not self.settings.permutations or (of_patients[patient] != truth).any():
            return None
        card = self._card(self.data.features.values)
        sides = [
            [rows["patient_id"].isin(side).to_numpy() for side in (f.training, f.held_out)] for f in folds
        ]
        values = feature_matrix(self.data.features.values, card)
        score = partial(_refitted_skill, self.target, card, self._estimator(), values, patient, sides)
        strata = pd.factorize(names.map(self.split.repeats[0]))[0]
        p = permutation_p(score, of_patients, strata, self.settings.seed, self.settings.permutations)
        return None if math.isnan(p) else p

    def size(self, rows: pd.DataFrame) -> int:
        """How many of `unit` these rows stand for."""
        return len(rows)

    def inputs(self) -> list[str]:
        """Digests of what the model learns from."""
        return [digest(part.to_csv(index=False)) for part in (self.data.rows, self.data.features.values)]

    def _estimator(self) -> Any:
        return build_estimator(self.settings.model.network, self.settings.seed)

    def _card(self, features: Iterable[Any]) -> TabularCard:
        names = list(features)
        categories = {name: found for name, found in self.data.features.categories.items() if name in names}
        return TabularCard(
            self.settings.model.name, features=names, categories=categories, **self.target.plan
        )

    def _who(self) -> str:
        return f"{counted(len(self.patients), 'patient')}{' (synthetic)' if self.inventory.synthetic else ''}"

    def _record(self) -> dict[str, Any]:
        features, settings = self.data.features, plain(self.settings)
        tags = code_tags(tracking_root()) | {"version.scikit-learn": version("scikit-learn")}
        tags |= {"data_hash": digest(self.inputs()), "split_hash": self.split.fingerprint, "task": self.task}
        tags |= {"synthetic": str(self.inventory.synthetic).lower()}
        plan = {
            "task": self.task,
            **self.target.plan,
            "features": list(features.values),
            "covariates": features.covariates,
        }
        decisive = [
            tags[name] for name in ("data_hash", "split_hash", "version.lobule", "version.scikit-learn")
        ]
        chosen = [settings[name] for name in ("model", *self.shown_settings)]
        return {"fingerprint": digest(decisive, chosen, plan), "plan": plan, "tags": tags}

    def _inputs_section(self) -> Section:
        features = self.data.features
        kinds = {name: ", ".join(found) for name, found in features.categories.items()}
        columns = [
            (name, "covariate" if name in features.covariates else "feature", missing, kinds.get(name))
            for name, missing in features.values.isna().sum().items()
        ]
        unused = [(name, f"not used: {reason}", None, None) for name, reason in features.unused.items()]
        table = pd.DataFrame([*unused, *columns], columns=["column", "role", "missing", "categories"]).astype(
            {"missing": "Int64"}
        )
        return Section("Features", tables={f"{TABLES}/features": table})

    def _flow(self, scored: pd.DataFrame) -> list[Step]:
        *steps, used = self.data.flow
        if (patients := scored["patient_id"].nunique()) == used.patients:
            return self.data.flow
        size = self.size(scored)
        unscored = Step("In folds that were not scored", used.patients - patients, used.images - size)
        return [*steps, unscored, Step(used.step, patients, size)]


def outcome_fingerprints(rows: pd.DataFrame) -> dict[str, str]:
    """A digest of each patient's truth. Features are left out, so that runs on other measurements can be paired."""
    return {
        str(patient): digest(sorted(theirs.drop(columns="patient_id").to_numpy().tolist()))
        for patient, theirs in rows.groupby("patient_id")
    }


def _refitted_skill(
    target: Target,
    card: TabularCard,
    estimator: Any,
    values: np.ndarray,
    patient: np.ndarray,
    sides: list[list[np.ndarray]],
    outcomes: np.ndarray,
) -> float:
    """The mean skill over the folds, when the patients have these `outcomes`. `patient` is that of each row."""
    truth, skills = outcomes[patient], []
    for training, held_out in sides:
        model = TabularModel.fit_matrix(card, estimator, values[training], truth[training])
        skills.append(target.skill(truth[held_out], model.outputs(values[held_out])))
    return float(mean_of_defined(np.array(skills)))
