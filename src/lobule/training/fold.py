"""Fitting one fold's model on its training patients."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

from lobule.cohort.splits import Fold
from lobule.cohort.stratify import draw, strata
from lobule.digests import digest
from lobule.errors import UserError
from lobule.evaluation.grades import PERCENTILE
from lobule.files import remove, written_aside
from lobule.inference.card import ONNX, ModelCard, fingerprints
from lobule.inference.export import export_onnx
from lobule.inference.model import Model
from lobule.inference.predictor import Predictor
from lobule.inference.runtimes import choose_device, in_turn
from lobule.lanes import usable_cores
from lobule.tables import write_table
from lobule.tasks.base import placing_of
from lobule.tasks.grading.scoring import best_percentile
from lobule.tiles.sampling import UNCHANGED, PatchSampler
from lobule.training.engine import fit
from lobule.training.features import feature_sampler
from lobule.training.fold_scoring import predicted_tallies
from lobule.training.module import Batches, FoldModule
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder
from lobule.training.schedule import Schedule
from lobule.training.starting import inherit, starting_model

FEWEST_FOR_VALIDATION = 20
MOST_WORKERS = 12


def set_aside(prepared: Prepared, fold: Fold) -> tuple[list[str], list[str]]:
    """The fold's annotated training patients, as those that fit the weights and those that choose among them."""
    patients = [patient for patient in fold.training if patient in prepared.tiles]
    count = (
        round(prepared.settings.set_aside * len(patients)) if len(patients) >= FEWEST_FOR_VALIDATION else 0
    )
    aside = draw(strata(prepared.inventory.cohort.only(patients)), count, ("validation", fold.name))
    return [patient for patient in patients if patient not in aside], sorted(aside)


def fit_fold(
    prepared: Prepared,
    fold: Fold,
    schedule: Schedule,
    run: RunFolder,
    on_round: Callable[[dict[str, float]], None],
) -> None:
    module = fold_module(prepared, fold, schedule, on_round)
    fit(module, choose_device(prepared.settings.device), fold.name, run.checkpoint(fold))
    keep_model(prepared, fold, run, module)


def fold_module(
    prepared: Prepared, fold: Fold, schedule: Schedule, on_round: Callable[[dict[str, float]], None]
) -> FoldModule:
    settings, plan, device = prepared.settings, prepared.plan, choose_device(prepared.settings.device)
    seed = (settings.seed, int(digest(fold.name)[:8], 16))
    torch.manual_seed(int(digest(seed)[:8], 16))
    model = _new_model(prepared, fold)
    fitting, choosing = ([prepared.tiles[p] for p in part] for part in set_aside(prepared, fold))
    placing = placing_of(prepared.task, plan)
    sampler = PatchSampler(fitting, plan.patch, settings.augment, True, placing)
    frozen = getattr(model.network, "is_frozen", False)
    training = Batches(
        feature_sampler(model, fitting, settings, device) if frozen else sampler, settings.batch_size, seed
    )
    validation = None
    if any(tiles.class_pixels.any() for tiles in choosing):
        unchanged = PatchSampler(
            choosing, plan.patch, UNCHANGED, False, placing and placing._replace(largest=1)
        )
        validation = Batches(unchanged, settings.batch_size, (0,))
    # On a CPU the network needs every core, and patches cost next to nothing beside it.
    spare = min(MOST_WORKERS, usable_cores() - 1) if device == "cuda" else 0
    workers = spare if settings.workers is None else settings.workers
    return FoldModule(model, settings, schedule, training, validation, workers, on_round)


def keep_model(prepared: Prepared, fold: Fold, run: RunFolder, module: FoldModule) -> None:
    write_table(run.curves(fold), pd.DataFrame(module.curves))
    model, choosing = module.chosen_model(), prepared.labelled(set_aside(prepared, fold)[1])
    if PERCENTILE in model.card.thresholds and choosing and prepared.settings.threshold is None:
        predictor = Predictor(
            [(model.card, in_turn(model.to(choose_device(prepared.settings.device)).batch_scores))]
        )
        with TemporaryDirectory() as scratch:
            tallies = predicted_tallies(prepared, fold, predictor, choosing, Path(scratch), lambda *_: None)
        model.card.thresholds = {PERCENTILE: best_percentile(tallies)}
    with written_aside(run.model(fold)) as aside:
        model.cpu().save(aside)
        # A network that doesn't translate is run by PyTorch.
        with suppress(UserError):
            export_onnx(model, aside / ONNX)
    remove(run.checkpoint(fold))


def _new_model(prepared: Prepared, fold: Fold) -> Model:
    settings, labelled = (
        prepared.settings,
        [patient for patient in fold.training if patient in prepared.tiles],
    )
    seen = fingerprints(prepared.inventory, prepared.split.cohort_id, labelled)
    thresholds = prepared.task.thresholds(settings.threshold)
    model = Model(
        ModelCard(settings.model, prepared.plan, settings.icc, thresholds, seen, _shares(prepared, labelled))
    )
    if settings.start_from:
        inherit(model, starting_model(prepared, fold))
    else:
        model.load_pretrained()
    return model


def _shares(prepared: Prepared, patients: list[str]) -> dict[str, float]:
    class_map = prepared.plan.class_map
    if prepared.task.label_kind == "areas":
        # Only where a tile fits is counted, which would make thin structures seem rarer than they are.
        return {}
    if prepared.task.label_kind == "images":
        each = [
            prepared.inventory.classes(entry, class_map, "images") for entry in prepared.labelled(patients)
        ]
        amounts = np.array([sum(name in classes for classes in each) for name in class_map.names])
    else:
        amounts = sum(prepared.tiles[patient].class_pixels.sum(axis=0) for patient in patients)[1:]  # type: ignore[index]
    return dict(zip(class_map.names, (amounts / max(1, amounts.sum())).tolist(), strict=False))
