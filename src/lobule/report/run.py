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
from lobule.evaluation.estimates import fold_table
from lobule.report.document import Section
from lobule.report.glossary import counted, optimism
from lobule.report.methods import aim, methods_text
from lobule.report.plots import curves_figure
from lobule.report.results import Page, Results, write_results
from lobule.report.sections import flow_section, reproduction_section, sealed_set_sentence
from lobule.settings import Settings
from lobule.tasks.base import Task
from lobule.tasks.plan import Plan

MOST_PICTURES, MOST_METRICS_SHOWN = 6, 4


class Overlay(NamedTuple):
    """A picture of one image's truth and prediction, as a file."""

    caption: str
    path: Path


@dataclass(frozen=True)
class RunSummary:
    """All that the page of a network's run is written from."""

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
    """Write the results of a network's run, with its worst cases, patients, methods and training curves."""
    inventory, classes = run.inventory, run.plan.class_map.names
    results = Results(inventory, run.tallies, run.scorer, run.task.headline, classes, run.clinical)
    sealed, scored = inventory.cohort.patients.keys() - set(run.split.development), results.patients
    predicted = [e for e in predicted_rows(inventory, run.task.label_kind) if e.patient_id not in sealed]
    unscored = [] if run.settings.predicted_truth else predicted
    methods = methods_text(run.settings, run.plan, run.split, run.record, run.curves, scored, predicted)
    folds = folds_section(results, run.by_fold)
    folds.title += ", and its training"
    folds.tables["curves"], folds.shown["curves"] = run.curves, pd.DataFrame()
    folds.figures["curves"] = curves_figure(run.curves)
    sections = [
        flow_section(
            inventory.cohort, sealed, run.labelled, unscored, set(scored["patient_id"]), run.clinical
        ),
        Section("Methods", f"{methods}\n\n{run.record.get('tuning', '')}"),
        reproduction_section(run.record, "images, annotations"),
        folds,
        Section("All settings", code=run.experiment, folded=True),
    ]
    context = (
        f"A network was trained to {aim(run.plan)}. Each patient was predicted by a model that was not trained on "
        f"them. {sealed_set_sentence(len(sealed), run.test_scorings)}"
    )
    warnings = [optimism("this run", run.tuned_on)] if run.tuned_on else []
    if predicted and run.settings.predicted_truth:
        warnings.append(scored_against_predictions(len(predicted)))
    title = f"{run.settings.model.name} on {run.split.cohort_name}"
    write_results(out, results, Page(title, context, sections, [_worst_cases(run, results)], warnings))


def folds_section(results: Results, by_fold: dict[str, dict[str, Estimate]]) -> Section:
    """The headline metrics of each fold, with all of them in folds.csv."""
    names = results.headline[:MOST_METRICS_SHOWN]
    rows = [(fold, *(metrics[name].text for name in names)) for fold, metrics in by_fold.items()]
    shown = pd.DataFrame(rows, columns=["Fold", *map(results.words.title, names)])
    return Section("Each fold", tables={"folds": fold_table(by_fold)}, shown={"folds": shown}, folded=True)


def _worst_cases(run: RunSummary, results: Results) -> Section:
    metric, pictures = results.patient_metric, list[tuple[str, np.ndarray]]()
    for patient, value in results.worst_first[["patient_id", metric]].to_numpy():
        if patient in run.overlays and len(pictures) < MOST_PICTURES:
            caption, path = run.overlays[patient]
            score = "undefined" if np.isnan(value) else f"{value:.2f}"
            with Image.open(path) as picture:
                caption = f"Patient {patient}: {results.words.title(metric)} {score}. {caption}"
                pictures.append((caption, np.array(picture)))
    return Section(
        "Worst cases",
        f"One image of each of the {counted(len(pictures), 'patient')} on whom the model did worst. "
        + run.task.legend,
        pictures=pictures,
    )
