"""The files that sum up a run, from its folds' tallies."""

from typing import Any

import pandas as pd

from lobule.cohort.splits import Fold
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.evaluation.files import by_patient, write_metrics
from lobule.report.run import RunSummary, write_run_report
from lobule.settings_text import as_yaml
from lobule.tables import read_table, write_table
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder


def write_results(
    prepared: Prepared, folds: list[Fold], run: RunFolder, record: dict[str, Any]
) -> dict[str, Estimate]:
    parts = [Tallies.load(run.tallies(fold)) for fold in folds]
    tallies, scorer = Tallies.joined(parts), prepared.task.scorer(prepared.plan.class_map)
    metrics = estimate(tallies, scorer)
    by_fold = {fold.name: estimate(part, scorer) for fold, part in zip(folds, parts, strict=True)}
    rows = [(fold, name, *metric) for fold, each in by_fold.items() for name, metric in each.items()]
    write_table(run.path / "folds.csv", pd.DataFrame(rows, columns=["fold", "metric", *Estimate._fields]))
    headline = [(name, *metrics[name]) for name in prepared.task.headline]
    write_table(run.path / "headline.csv", pd.DataFrame(headline, columns=["metric", *Estimate._fields]))
    patients = by_patient(tallies, scorer)
    write_table(run.path / "patients.csv", patients)
    curves = pd.concat(
        [pd.read_csv(run.curves(fold)).assign(fold=fold.name) for fold in folds], ignore_index=True
    )
    write_table(run.path / "curves.csv", curves)

    for repeat in sorted({fold.repeat for fold in folds}):
        tables = [read_table(run.manifest(fold)).frame for fold in folds if fold.repeat == repeat]
        name = f"cohort_repeat_{repeat}.csv" if repeat else "cohort.csv"
        write_table(
            run.path / "predictions" / name, pd.concat(tables).sort_values(["patient_id", "slide_id"])
        )

    overlays = [
        (entry, run.overlay(fold, entry))
        for fold in folds
        if not fold.repeat
        for entry in prepared.pictured(fold)
    ]
    summary = RunSummary(
        title=f"{prepared.settings.model.name} on {prepared.split.cohort_name}",
        synthetic=prepared.inventory.synthetic,
        task=prepared.task,
        plan=prepared.plan,
        record=record,
        config=as_yaml(prepared.settings),
        metrics=metrics,
        by_fold=by_fold,
        patients=patients,
        curves=curves,
        overlays=overlays,
    )
    write_run_report(run.path / "report.html", summary)
    # Last, so that its presence means a finished run.
    write_metrics(run.path / "metrics.json", metrics)
    return metrics
