"""The page of a cross-validated run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.checks import predicted_rows, scored_against_predictions
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry, read_manifest
from lobule.cohort.splits import Split
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.evaluation.estimates import fold_table
from lobule.evaluation.pairing import paired_rows
from lobule.report.appearance import measure_appearance, training_appearance
from lobule.report.document import Section
from lobule.report.glossary import counted, optimism
from lobule.report.methods import aim, methods_text
from lobule.report.plots import curves_figure
from lobule.report.results import Page, Results, write_results
from lobule.report.sections import (
    patient_flow,
    patient_variables,
    patients_section,
    reproduction_section,
    sealed_set_sentence,
)
from lobule.report.worst_cases import worst_cases
from lobule.settings import Settings
from lobule.tasks.base import PixelTask, Scoring
from lobule.tasks.plan import Plan

MOST_METRICS_SHOWN = 4


@dataclass(frozen=True)
class RunSummary:
    """All that the page of a network's run is written from."""

    settings: Settings
    experiment: str
    inventory: Inventory
    clinical: pd.DataFrame | None
    split: Split
    labelled: list[Entry]
    task: PixelTask
    plan: Plan
    record: dict[str, Any]
    scorer: Scorer
    tallies: Tallies
    metrics: dict[str, Estimate]
    by_fold: dict[str, dict[str, Estimate]]
    curves: pd.DataFrame
    predictions: list[Path]
    """The manifest of each fold of the first repeat."""
    tuned_on: int
    test_scorings: int


def write_run_report(out: Path, run: RunSummary) -> None:
    """Write the results of a network's run, with its worst cases, patients, methods and training curves."""
    inventory, classes = run.inventory, run.plan.class_map.names
    proposed = [e for e in inventory.cohort.only(run.split.development).entries if e.is_training_only]
    cohort = replace(
        inventory.cohort, entries=tuple(e for e in inventory.cohort.entries if not e.is_training_only)
    )
    results = Results(inventory, run.tallies, run.scorer, run.task.headline, classes, run.clinical)
    sealed, scored = cohort.patients.keys() - set(run.split.development), results.patients
    predicted = [e for e in predicted_rows(inventory, run.task.label_kind) if e.patient_id not in sealed]
    kind, class_map = run.task.label_kind, run.plan.class_map
    pairs = [
        pair
        for path in run.predictions
        for pair in paired_rows(run.labelled, cohort, read_manifest(path), kind)
    ]
    left_out = {
        "Sealed for testing": [entry for patient in sealed for entry in cohort.patients[patient]],
        "Only proposed regions: trained on, not scored": [
            entry for entry in cohort.entries if proposed and entry.proposed_regions and not entry.annotations
        ],
        "Not annotated": [entry for entry in cohort.entries if not entry.has_labels(kind)],
        "Unreviewed predictions: trained on, not scored": [] if run.settings.predicted_truth else predicted,
        "In folds that were not scored": set(run.labelled).difference(entry for entry, _ in pairs),
    }
    methods = methods_text(run.settings, run.plan, run.split, run.record, run.curves, scored, predicted)
    if proposed:
        methods += (
            f" On {counted(len(proposed), 'image')}, regions that a model had proposed for correction were used for "
            "training, and never for scoring."
        )
    sections = [
        patients_section(
            patient_flow(cohort, left_out),
            patient_variables(scored["patient_id"].tolist(), cohort, run.clinical),
        ),
        Section("Methods", f"{methods}\n\n{run.record.get('tuning', '')}"),
        reproduction_section(run.record, "images, annotations"),
        folds_section(results, run.by_fold, run.curves),
        training_appearance(measure_appearance(inventory, run.labelled, run.plan.scale, class_map)),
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
    scoring = Scoring(bool(run.plan.scale.mpp), run.settings.match_um)
    worst = worst_cases(results, pairs, run.task, class_map, scoring)
    write_results(out, results, Page(title, context, sections, [worst], warnings))


def folds_section(
    results: Results, by_fold: dict[str, dict[str, Estimate]], curves: pd.DataFrame | None = None
) -> Section:
    """The headline metrics of each fold, with all of them in folds.csv, and any training curves."""
    names = results.headline[:MOST_METRICS_SHOWN]
    rows = [(fold, *(metrics[name].text for name in names)) for fold, metrics in by_fold.items()]
    shown = pd.DataFrame(rows, columns=["Fold", *map(results.words.title, names)])
    section = Section("Each fold", tables={"folds": fold_table(by_fold)}, shown={"folds": shown}, folded=True)
    if curves is not None:
        section.title += ", and its training"
        section.tables["curves"], section.shown["curves"] = curves, pd.DataFrame()
        section.figures["curves"] = curves_figure(curves)
    return section
