"""A network's results: predicting and scoring held-out slides by the code of `lobule predict`, and the run's page."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.cohort.manifest.table import manifest_frame
from lobule.cohort.splits import Fold
from lobule.console import progress_bar
from lobule.evaluation import Counts, Tallies
from lobule.inference.card import read_card
from lobule.inference.predictions import FOR_SCORING, classified_together, write_prediction
from lobule.inference.predictor import Predictor, choose_device
from lobule.inference.runs import open_runtime
from lobule.inference.spreading import map_images
from lobule.inference.windows import InferenceRegion
from lobule.jobs.pool import Mapper, StaysHere
from lobule.report.methods import hardware_sentence
from lobule.report.run import RunSummary, write_run_report
from lobule.tables import write_table
from lobule.tasks.base import Scoring
from lobule.training.learner import RunResults
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder


@dataclass(frozen=True)
class HeldOutScoring:
    """Predicts images into `folder` and scores the files, in any process.

    Attributes:
        advance: Is told how many more images are done.
    """

    predictor: Predictor
    reading: ReadOptions
    scoring: Scoring
    folder: Path
    advance: Callable[[int], None]

    def __call__(
        self, share: Sequence[tuple[Entry, Path | None]], mapper: Mapper
    ) -> list[tuple[Entry, Counts]]:
        """For each row, with the path of its overlay if it gets one: the predicted row and its counts."""
        known = classified_together(
            [self.predictor], [InferenceRegion(Case(e, self.reading)) for e, _ in share]
        )
        results = [self._scored(*row, mapper, scores) for row, scores in zip(share, known, strict=True)]
        self.advance(len(share))
        return results

    def _scored(
        self, entry: Entry, overlay: Path | None, mapper: Mapper, scores: np.ndarray | None
    ) -> tuple[Entry, Counts]:
        task, plan, truth = self.predictor.task, self.predictor.plan, Case(entry, self.reading)
        region = InferenceRegion(truth, wanted=task.labels(truth, plan).touches if task.has_shapes else None)
        predicted, _ = write_prediction([self.predictor], region, self.folder, FOR_SCORING, mapper, scores)
        prediction = replace(truth, entry=predicted)
        if overlay:
            overlay.parent.mkdir(parents=True, exist_ok=True)
            picture = task.overlay(truth, prediction, plan.class_map)
            Image.fromarray(picture).save(overlay, quality=88, subsampling=0)
        return predicted, task.tally(truth, prediction, plan.class_map, self.scoring)


def predict_and_tally(
    prepared: Prepared, fold: Fold, predictor: Predictor, entries: Sequence[Entry], folder: Path
) -> Tallies:
    """Predict these images into `folder`, and score the files."""
    return _rows_and_tallies(prepared, fold, predictor, entries, folder, {})[1]


def score_saved_model(prepared: Prepared, fold: Fold, run: RunFolder, staged: Path) -> Tallies:
    """Score a fold's model, and write its predictions and overlays into `staged`.

    The model is read back from its files, so that what is reported is what a user gets.
    """
    model, entries = run.model(fold), prepared.scored_on(fold.held_out)
    predictor = Predictor([(read_card(model), open_runtime(model, choose_device(prepared.settings.device)))])
    overlays = {
        entry.slide_id: run.staged(run.overlay(fold, entry), staged) for entry in prepared.pictured(fold)
    }
    folder = run.staged(run.predictions(fold, entries), staged)
    rows, tallies = _rows_and_tallies(prepared, fold, predictor, entries, folder, overlays)

    def in_run(value: Any) -> Any:
        is_staged = isinstance(value, Path) and value.is_relative_to(staged)
        return run.path / value.relative_to(staged) if is_staged else value

    def as_committed(row: Entry) -> Entry:
        extra = {column: in_run(value) for column, value in row.extra.items()} | {"model": model}
        return replace(row, annotations=tuple(map(in_run, row.annotations)), extra=extra)

    manifest = manifest_frame(run.manifest(fold), list(map(as_committed, rows)))
    write_table(run.staged(run.manifest(fold), staged), manifest)
    return tallies


def _rows_and_tallies(
    prepared: Prepared,
    fold: Fold,
    predictor: Predictor,
    entries: Sequence[Entry],
    folder: Path,
    overlays: dict[str, Path],
) -> tuple[list[Entry], Tallies]:
    inventory, scoring = (
        prepared.inventory,
        Scoring(bool(prepared.plan.scale.mpp), prepared.settings.match_um),
    )
    with progress_bar() as bar:
        advance = StaysHere(partial(bar.advance, bar.add_task(f"Predicting {fold.name}", total=len(entries))))
        results = map_images(
            HeldOutScoring(predictor, inventory.reading, scoring, folder, advance),
            [(entry, overlays.get(entry.slide_id)) for entry in entries],
            [math.prod(inventory.facts[entry.slide_id].extent[2:]) for entry in entries],
            predictor.has_device,
        )
    counts = ((row.patient_id, each) for row, each in results)
    tallies = Tallies.of_fold(fold.name, counts, prepared.task.scorer(prepared.plan.class_map))
    return [row for row, _ in results], tallies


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
