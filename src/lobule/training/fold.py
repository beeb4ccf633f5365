"""One fold: fit a model on its training patients, then predict and tally the ones it holds out."""

import os
from collections.abc import Callable
from dataclasses import replace

import pandas as pd
import torch
from PIL import Image

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Entry, write_manifest
from lobule.cohort.splits import Fold
from lobule.cohort.stratify import draw, strata
from lobule.console import tracked
from lobule.digests import digest
from lobule.evaluation import Counts, Tallies
from lobule.files import remove, written_aside
from lobule.inference.model import Model, ModelCard, load_model
from lobule.inference.predictions import write_prediction
from lobule.tables import write_table
from lobule.tasks.base import Scoring
from lobule.tiles.sampling import UNCHANGED, PatchSampler
from lobule.training.engine import choose_device, fit
from lobule.training.module import Batches, FoldModule
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder
from lobule.training.schedule import Schedule

FEWEST_FOR_VALIDATION, VALIDATION_SHARE = 20, 0.15
MOST_WORKERS = 12


def set_aside(prepared: Prepared, fold: Fold) -> tuple[list[str], list[str]]:
    """The fold's annotated training patients, as those that fit the weights and those that choose among them."""
    patients = [patient for patient in fold.training if patient in prepared.tiles]
    count = round(VALIDATION_SHARE * len(patients)) if len(patients) >= FEWEST_FOR_VALIDATION else 0
    aside = draw(strata(prepared.inventory.cohort.only(patients)), count, ("validation", fold.name))
    return [patient for patient in patients if patient not in aside], sorted(aside)


def fit_fold(
    prepared: Prepared,
    fold: Fold,
    schedule: Schedule,
    run: RunFolder,
    on_round: Callable[[dict[str, float]], None],
) -> None:
    settings, plan = prepared.settings, prepared.plan
    fitting, choosing = ([prepared.tiles[p] for p in part] for part in set_aside(prepared, fold))
    seed = (settings.seed, int(digest(fold.name)[:8], 16))
    training = Batches(
        PatchSampler(fitting, plan.patch, settings.augment, balanced=True), settings.batch_size, seed
    )
    validation = None
    if any(tiles.class_pixels.any() for tiles in choosing):
        validation = Batches(
            PatchSampler(choosing, plan.patch, UNCHANGED, balanced=False), settings.batch_size, (0,)
        )

    torch.manual_seed(int(digest(seed)[:8], 16))
    thresholds = prepared.task.thresholds(settings.threshold)
    model = Model(
        ModelCard(
            settings.model, plan, settings.icc, thresholds, _seen(prepared, fold), _shares(prepared, fold)
        )
    )
    model.load_pretrained()
    device = choose_device(settings.device)
    # On a CPU the network needs every core, and patches cost next to nothing beside it.
    spare = min(MOST_WORKERS, (os.cpu_count() or 1) - 1) if device == "cuda" else 0
    workers = spare if settings.workers is None else settings.workers
    module = FoldModule(model, settings, schedule, training, validation, workers, on_round)
    fit(module, device, fold.name, run.checkpoint(fold))
    write_table(run.curves(fold), pd.DataFrame(module.curves))
    module.chosen_model().cpu().save(run.model(fold))
    remove(run.checkpoint(fold))


def score_fold(prepared: Prepared, fold: Fold, run: RunFolder) -> None:
    """Score the saved model, from the saved predictions: what is reported is what a user gets."""
    model = load_model(run.model(fold)).to(choose_device(prepared.settings.device))
    inventory, task, class_map = prepared.inventory, prepared.task, prepared.plan.class_map
    scoring = Scoring(bool(prepared.plan.scale.mpp), prepared.settings.match_um)
    pictured, rows = {entry.slide_id for entry in prepared.pictured(fold)}, []

    def tally(entry: Entry) -> tuple[str, Counts]:
        truth = inventory.case(entry)
        predicted = write_prediction(
            model, truth, run.predictions(fold), task.labels(truth, class_map).touches
        )
        extra: dict = {**predicted.extra, "model": run.model(fold)}
        rows.append(replace(predicted, extra=extra))
        prediction = replace(truth, entry=predicted)
        if entry.slide_id in pictured:
            with written_aside(run.overlay(fold, entry)) as aside:
                Image.fromarray(task.overlay(truth, prediction, class_map)).save(
                    aside, quality=88, subsampling=0
                )
        return entry.patient_id, task.tally(truth, prediction, class_map, scoring)

    tallies = Tallies.of_fold(
        fold.name, map(tally, tracked(prepared.labelled(fold.held_out), f"Predicting {fold.name}"))
    )
    write_manifest(run.manifest(fold), rows)
    tallies.save(run.tallies(fold))


def _seen(prepared: Prepared, fold: Fold) -> dict[str, list[str]]:
    rows = [(entry, prepared.inventory.facts[entry.slide_id]) for entry in prepared.labelled(fold.training)]
    return {
        "patients": sorted(
            {digest(prepared.split.cohort_id, match_key(entry.patient_id)) for entry, _ in rows}
        ),
        "images": sorted({facts.content for _, facts in rows if not facts.blank}),
    }


def _shares(prepared: Prepared, fold: Fold) -> dict[str, float]:
    class_map, kind = prepared.plan.class_map, prepared.task.label_kind
    each = [prepared.inventory.classes(entry, class_map, kind) for entry in prepared.labelled(fold.training)]
    return {name: sum(name in classes for classes in each) / len(each) for name in class_map.names}
