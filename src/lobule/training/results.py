"""The files that sum up a run, from its folds' tallies."""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from lobule.cohort.facts import class_name
from lobule.cohort.identifiers import match_key
from lobule.cohort.ledger import cohort_ledger
from lobule.cohort.manifest import Entry
from lobule.cohort.patients import read_patients
from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.digests import digest, digest_files
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.evaluation.files import write_metrics
from lobule.evaluation.truths import TALLIES_FILE, TRUTH_FILE, Truths
from lobule.files import write_text
from lobule.report.document import FIGURES, TABLES
from lobule.report.glossary import optimism
from lobule.report.provenance import EXPERIMENT
from lobule.report.run import Overlay, RunSummary, write_run_report
from lobule.settings import Settings
from lobule.settings_text import plain
from lobule.study import study_root
from lobule.tables import read_table, write_table
from lobule.tracking import TrackedRun
from lobule.tracking.secrets import redacted
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder

RESULT_FILES = (
    "metrics.json",
    "report.html",
    "headline.csv",
    "patients.csv",
    "folds.csv",
    "curves.csv",
    EXPERIMENT,
    TALLIES_FILE,
    TRUTH_FILE,
)
RESULT_FOLDERS = (FIGURES, TABLES)
# A rerun elsewhere has its own.
NOT_REPRODUCED = ("out", "overwrite", "launcher", "device", "workers")


def write_results(
    prepared: Prepared, folds: list[Fold], run: RunFolder, record: dict[str, Any]
) -> dict[str, Estimate]:
    parts = [Tallies.load(run.tallies(fold)) for fold in folds]
    tallies, scorer = Tallies.joined(parts), prepared.task.scorer(prepared.plan.class_map)
    metrics = estimate(tallies, scorer)
    truths = _truths(prepared, sorted(set(tallies.patients.tolist())))
    experiment = experiment_text(prepared.settings)
    tallies.save(run.path / TALLIES_FILE)
    truths.save(run.path / TRUTH_FILE)
    write_text(run.path / EXPERIMENT, experiment)

    manifests = {fold: read_table(run.manifest(fold)).frame for fold in folds}
    for repeat in sorted({fold.repeat for fold in folds}):
        rows = pd.concat(table for fold, table in manifests.items() if fold.repeat == repeat)
        name = f"cohort_repeat_{repeat}.csv" if repeat else "cohort.csv"
        write_table(run.path / "predictions" / name, rows.sort_values(["patient_id", "slide_id"]))

    with cohort_ledger(prepared.inventory, study_root(), save=False) as (ledger, _):
        test_scorings = len(ledger.test_scorings)
    summary = RunSummary(
        settings=prepared.settings,
        experiment=experiment,
        inventory=prepared.inventory,
        clinical=clinical_table(prepared.settings, prepared.inventory.cohort.path),
        split=prepared.split,
        labelled=prepared.labelled(prepared.split.development),
        task=prepared.task,
        plan=prepared.plan,
        record=record,
        scorer=scorer,
        tallies=tallies,
        metrics=metrics,
        by_fold={fold.name: estimate(part, scorer) for fold, part in zip(folds, parts, strict=True)},
        curves=pd.concat(
            [pd.read_csv(run.curves(fold)).assign(fold=fold.name) for fold in folds], ignore_index=True
        ),
        overlays=_overlays(prepared, manifests, run),
        tuned_on=truths.tuned_on,
        test_scorings=test_scorings,
    )
    write_run_report(run.path, summary)
    # Last, so that its presence means a finished run.
    write_metrics(run.path / "metrics.json", metrics)
    return metrics


def note_optimism(run: Path, tracked: TrackedRun) -> None:
    """In MLflow and in the terminal, if the patients that a finished run scored helped to choose its settings."""
    patients = Truths.load(run / TRUTH_FILE).tuned_on
    tracked.set_tag("optimistic", str(bool(patients)).lower())
    if patients:
        say(optimism("this run", patients), style="yellow")


def clinical_table(settings: Settings, manifest: Path) -> pd.DataFrame | None:
    """The `patients` table. The demo brings its own."""
    if settings.patients:
        return read_patients(settings.patients, settings.patient_column)
    is_demo, table = not settings.cohort and settings.data.name == "demo", manifest.with_name("patients.csv")
    return read_patients(table) if is_demo and table.exists() else None


def _truths(prepared: Prepared, patients: list[str]) -> Truths:
    """An annotated image's pixels are left out, so that a run on recoloured copies can still be paired."""
    settings, reading = prepared.settings, prepared.inventory.reading
    # The cores of a tissue microarray share their files.
    files = cache(digest_files)

    def truth(entry: Entry) -> str:
        facts = prepared.inventory.facts[entry.slide_id]
        if prepared.task.label_kind == "images":
            return digest(facts.content, facts.extent, entry.label)
        return digest(files(entry.annotations), facts.extent, facts.mpp, reading.masks, reading.unmarked)

    fingerprints = {digest(prepared.split.cohort_id, match_key(patient)) for patient in patients}
    return Truths(
        {patient: digest(sorted(map(truth, prepared.labelled([patient])))) for patient in patients},
        len(fingerprints.intersection(settings.tuned_on)),
    )


def experiment_text(settings: Settings) -> str:
    kept = {key: value for key, value in plain(settings).items() if key not in NOT_REPRODUCED}
    return "# @package _global_\n" + redacted(yaml.safe_dump(kept, sort_keys=False, allow_unicode=True))


def _overlays(prepared: Prepared, manifests: dict[Fold, pd.DataFrame], run: RunFolder) -> dict[str, Overlay]:
    """Each patient's first picture, or for labelled images the first that was given the wrong class."""
    overlays: dict[str, Overlay] = {}
    mistakes: dict[str, Overlay] = {}
    for fold, manifest in manifests.items():
        called = dict(zip(manifest["slide_id"], manifest.get("label", ()), strict=False))
        for entry in () if fold.repeat else prepared.pictured(fold):
            caption, path = f"Image {entry.slide_id}", run.overlay(fold, entry)
            if prepared.task.label_kind == "images":
                true = class_name(prepared.plan.class_map, entry.label or "")
                if true and true != called[entry.slide_id]:
                    wrong = f"{caption} is {true}, and was called {called[entry.slide_id]}."
                    mistakes.setdefault(entry.patient_id, Overlay(wrong, path))
            overlays.setdefault(entry.patient_id, Overlay(f"{caption}.", path))
    return overlays | mistakes
