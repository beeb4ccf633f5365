"""The page of a cross-validated run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from lobule.cohort.checks import predicted_rows, scored_against_predictions
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.splits import Split
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.evaluation.estimates import by_patient, fold_table, is_better_lower
from lobule.report.document import Section, write_document
from lobule.report.glossary import Glossary, counted, optimism
from lobule.report.methods import aim, methods_text
from lobule.report.plots import curves_figure
from lobule.report.scores import score_sections, score_sentence
from lobule.report.sections import flow_section, reproduction_section, sealed_set_sentence
from lobule.settings import Settings
from lobule.tasks import Task
from lobule.tasks.plan import Plan

MOST_PICTURES, MOST_METRICS_SHOWN = 6, 4


class Overlay(NamedTuple):
    caption: str
    path: Path


@dataclass(frozen=True)
class RunSummary:
    settings: Settings
    experiment: str
    inventory: Inventory
    clinical: pd.DataFrame | None
    split: Split
    labelled: list[Entry]
    task: Task
    plan: Plan
    record: dict[str, Any]
    scorer: Scorer
    tallies: Tallies
    metrics: dict[str, Estimate]
    by_fold: dict[str, dict[str, Estimate]]
    curves: pd.DataFrame
    overlays: dict[str, Overlay]
    """One for each patient."""
    tuned_on: int
    test_scorings: int


def write_run_report(out: Path, run: RunSummary) -> None:
    cohort, classes, words = run.inventory.cohort, run.plan.class_map.names, Glossary(run.tallies.counts)
    patients, ranking = by_patient(run.tallies, run.scorer), words.of_one_patient(run.task.headline)
    worst_first = patients.sort_values(ranking, ascending=not is_better_lower(ranking), kind="stable")
    names = list(dict.fromkeys([ranking, *run.task.headline]))
    shown = worst_first[["patient_id", "fold", *names]].dropna(axis="columns", how="all")
    headline, *details = score_sections(run.tallies, run.scorer, run.task, classes, cohort, run.clinical)
    sealed = cohort.patients.keys() - set(run.split.development)
    predicted = [e for e in predicted_rows(run.inventory, run.task.label_kind) if e.patient_id not in sealed]
    unscored = [] if run.settings.predicted_truth else predicted
    sections = [
        headline,
        _worst_cases(run, worst_first, ranking, words),
        *details,
        flow_section(cohort, sealed, run.labelled, unscored, set(patients["patient_id"]), run.clinical),
        Section(
            "Methods",
            methods_text(run.settings, run.plan, run.split, run.record, run.curves, patients, predicted)
            + "\n\n"
            + run.record.get("tuning", ""),
        ),
        reproduction_section(run.record, "images, annotations"),
        Section(
            "Each patient",
            "The worst come first. An empty cell is undefined.",
            {"patients": patients},
            shown={
                "patients": shown.rename(columns=words.title).rename(
                    columns={"patient id": "Patient", "fold": "Fold"}
                )
            },
            folded=True,
        ),
        _folds(run, words),
        Section("All settings", code=run.experiment, folded=True),
    ]
    summary = (
        f"A network was trained to {aim(run.plan)}. {score_sentence(run.tallies, run.metrics, run.task.headline)} "
        "Each patient was predicted by a model that was not trained on them. "
        + sealed_set_sentence(len(sealed), run.test_scorings)
    )
    title = f"{run.settings.model.name} on {run.split.cohort_name}"
    warnings = [optimism("this run", run.tuned_on)] if run.tuned_on else []
    if predicted and run.settings.predicted_truth:
        warnings.append(scored_against_predictions(len(predicted)))
    write_document(out, title, run.inventory.synthetic, summary, sections, warnings)


def _worst_cases(run: RunSummary, worst_first: pd.DataFrame, metric: str, words: Glossary) -> Section:
    pictures: list[tuple[str, np.ndarray]] = []
    for patient, value in worst_first[["patient_id", metric]].to_numpy():
        if patient in run.overlays and len(pictures) < MOST_PICTURES:
            caption, path = run.overlays[patient]
            score = "undefined" if np.isnan(value) else f"{value:.2f}"
            with Image.open(path) as picture:
                pictures.append(
                    (f"Patient {patient}: {words.title(metric)} {score}. {caption}", np.array(picture))
                )
    return Section(
        "Worst cases",
        f"One image of each of the {counted(len(pictures), 'patient')} on whom the model did worst. "
        + run.task.legend,
        pictures=pictures,
    )


def _folds(run: RunSummary, words: Glossary) -> Section:
    names = run.task.headline[:MOST_METRICS_SHOWN]
    shown = [(fold, *(each[name].text for name in names)) for fold, each in run.by_fold.items()]
    return Section(
        "Each fold, and its training",
        tables={"folds": fold_table(run.by_fold), "curves": run.curves},
        figures={"curves": curves_figure(run.curves)},
        shown={
            "folds": pd.DataFrame(shown, columns=["Fold", *map(words.title, names)]),
            "curves": pd.DataFrame(),
        },
        folded=True,
    )
