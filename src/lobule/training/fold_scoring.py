"""Predicting and tallying the patients that a fold holds out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry, write_manifest
from lobule.cohort.splits import Fold
from lobule.console import tracked
from lobule.evaluation import Counts, Tallies
from lobule.files import written_aside
from lobule.inference.card import read_card
from lobule.inference.focus import Focus
from lobule.inference.predictions import FOR_SCORING, write_prediction
from lobule.inference.predictor import Predictor
from lobule.inference.runtimes import choose_device, open_runtime
from lobule.lanes import in_lanes
from lobule.tasks.base import Scoring
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder


def score_fold(prepared: Prepared, fold: Fold, run: RunFolder) -> None:
    """Score the saved model, from the saved predictions: what is reported is what a user gets."""
    folder, pictured, rows = run.model(fold), {entry.slide_id for entry in prepared.pictured(fold)}, []
    predictor = Predictor(
        [(read_card(folder), open_runtime(folder, choose_device(prepared.settings.device)))]
    )

    def keep(truth: Case, prediction: Case) -> None:
        rows.append(replace(prediction.entry, extra={**prediction.entry.extra, "model": folder}))
        if truth.entry.slide_id in pictured:
            picture = prepared.task.overlay(truth, prediction, prepared.plan.class_map)
            with written_aside(run.overlay(fold, truth.entry)) as aside:
                Image.fromarray(picture).save(aside, quality=88, subsampling=0)

    tallies = predicted_tallies(
        prepared, fold, predictor, prepared.labelled(fold.held_out), run.predictions(fold), keep
    )
    write_manifest(run.manifest(fold), rows)
    tallies.save(run.tallies(fold))


def predicted_tallies(
    prepared: Prepared,
    fold: Fold,
    predictor: Predictor,
    entries: Sequence[Entry],
    folder: Path,
    keep: Callable[[Case, Case], None],
) -> Tallies:
    task, plan = prepared.task, prepared.plan
    scoring = Scoring(bool(plan.scale.mpp), prepared.settings.match_um)

    def tally(entry: Entry) -> tuple[str, Counts]:
        truth = prepared.inventory.case(entry)
        wanted = None if task.label_kind == "images" else task.labels(truth, plan).touches
        predicted = write_prediction([predictor], Focus(truth, wanted=wanted), folder, FOR_SCORING)
        prediction = replace(truth, entry=predicted)
        keep(truth, prediction)
        return entry.patient_id, task.tally(truth, prediction, plan.class_map, scoring)

    each = in_lanes(tally, tracked(entries, f"Predicting {fold.name}"))
    return Tallies.of_fold(fold.name, each, task.scorer(plan.class_map))
