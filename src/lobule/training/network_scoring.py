"""A network's results: predicting and scoring held-out slides by the code of `lobule predict`, and the run's page."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.cohort.manifest.table import manifest_frame
from lobule.cohort.splits import Fold
from lobule.console import tracked
from lobule.evaluation import Counts, Tallies
from lobule.inference.card import read_card
from lobule.inference.predictions import FOR_SCORING, write_prediction
from lobule.inference.predictor import Predictor, choose_device
from lobule.inference.runs import open_runtime
from lobule.inference.windows import InferenceRegion
from lobule.report.methods import hardware_sentence
from lobule.report.run import RunSummary, write_run_report
from lobule.tables import write_table
from lobule.tasks.base import Scoring
from lobule.threads import thread_map
from lobule.training.learner import RunResults
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder


def predict_and_tally(
    prepared: Prepared,
    fold: Fold,
    predictor: Predictor,
    entries: Sequence[Entry],
    folder: Path,
    keep: Callable[[Case, Case], None] = lambda *_: None,
) -> Tallies:
    """Predict these images into `folder`, and score the files. `keep` is given each truth with its prediction."""
    task, plan = prepared.task, prepared.plan
    scoring = Scoring(bool(plan.scale.mpp), prepared.settings.match_um)

    def tally(entry: Entry) -> tuple[str, Counts]:
        truth = prepared.inventory.case(entry)
        wanted = task.labels(truth, plan).touches if task.has_shapes else None
        predicted = write_prediction([predictor], InferenceRegion(truth, wanted=wanted), folder, FOR_SCORING)
        prediction = replace(truth, entry=predicted)
        keep(truth, prediction)
        return entry.patient_id, task.tally(truth, prediction, plan.class_map, scoring)

    return Tallies.of_fold(
        fold.name,
        thread_map(tally, tracked(entries, f"Predicting {fold.name}")),
        prepared.task.scorer(prepared.plan.class_map),
    )


def score_saved_model(prepared: Prepared, fold: Fold, run: RunFolder, staged: Path) -> Tallies:
    """Score a fold's model, and write its predictions and overlays into `staged`.

    The model is read back from its files, so that what is reported is what a user gets.
    """
    model, entries, rows = run.model(fold), prepared.scored_on(fold.held_out), {}
    predictor = Predictor([(read_card(model), open_runtime(model, choose_device(prepared.settings.device)))])
    pictured = {entry.slide_id for entry in prepared.pictured(fold)}

    def in_run(value: Any) -> Any:
        is_staged = isinstance(value, Path) and value.is_relative_to(staged)
        return run.path / value.relative_to(staged) if is_staged else value

    def keep(truth: Case, prediction: Case) -> None:
        entry = prediction.entry
        extra = {column: in_run(value) for column, value in entry.extra.items()} | {"model": model}
        rows[entry.slide_id] = replace(entry, annotations=tuple(map(in_run, entry.annotations)), extra=extra)
        if entry.slide_id in pictured:
            path = run.staged(run.overlay(fold, entry), staged)
            path.parent.mkdir(parents=True, exist_ok=True)
            picture = prepared.task.overlay(truth, prediction, prepared.plan.class_map)
            Image.fromarray(picture).save(path, quality=88, subsampling=0)

    folder = run.staged(run.predictions(fold, entries), staged)
    tallies = predict_and_tally(prepared, fold, predictor, entries, folder, keep)
    manifest = manifest_frame(run.manifest(fold), [rows[entry.slide_id] for entry in entries])
    write_table(run.staged(run.manifest(fold), staged), manifest)
    return tallies


def write_network_report(
    prepared: Prepared, record: dict[str, Any], staged: Path, results: RunResults
) -> None:
    """Write the run's page into `staged`. `record` is what its run.json holds."""
    run = results.run
    curves = [pd.read_csv(run.curves(fold)).assign(fold=fold.name) for fold in results.predictions]
    hardware = hardware_sentence(
        [json.loads(run.hardware(fold).read_bytes()) for fold in results.predictions]
    )
    summary = RunSummary(
        settings=prepared.settings,
        experiment=results.experiment,
        inventory=prepared.inventory,
        clinical=results.clinical,
        split=prepared.split,
        labelled=prepared.scored_on(prepared.split.development),
        task=prepared.task,
        plan=prepared.plan,
        record=record | {"hardware": hardware},
        scorer=prepared.task.scorer(prepared.plan.class_map),
        tallies=results.tallies,
        metrics=results.metrics,
        by_fold=results.by_fold,
        curves=pd.concat(curves, ignore_index=True),
        predictions=[run.manifest(fold) for fold in results.predictions if not fold.repeat],
        tuned_on=results.tuned_on,
        test_scorings=results.test_scorings,
    )
    write_run_report(staged, summary)
