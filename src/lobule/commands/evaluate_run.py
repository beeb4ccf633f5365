"""A run's predictions for patients it has never seen: the sealed ones, or an external cohort."""

from dataclasses import replace
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from lobule.annotations import ClassMap
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.commands.evaluation_results import stored_settings
from lobule.commands.predict import predict_cohort
from lobule.errors import UserError, listed
from lobule.inference.job import PredictionJob
from lobule.inference.predictions import FOR_SCORING
from lobule.inference.runs import FINAL, History, SavedRun, ask_if_same, find_exposure, training_pixel_size
from lobule.report.methods import aim
from lobule.settings import EvaluateSettings, FoldChoice, Side
from lobule.settings.training import LabelKind
from lobule.settings_text import plain
from lobule.study import recorded_path, shipped
from lobule.tasks.base import Task

# What the run's own cohort's files mean. None of it can be assumed of another cohort.
OF_THE_COHORT = (
    *("cohort", "data", "readers", "consensus", "masks", "unmarked", "mpp", "splits"),
    *("check_copies", "check_alignment", "same_patients"),
)


def settings_for(run: SavedRun, settings: EvaluateSettings) -> EvaluateSettings:
    """The settings with the run's task and, for its own test patients, the way that its cohort was read."""
    plan, trained = run.card.plan, stored_settings(run.path)
    settings = replace(settings, task=plan.task, labels=LabelKind(run.card.task.label_kind), icc=run.card.icc)
    own = trained.get("cohort") and recorded_path(trained["cohort"])
    if settings.data.name or (
        settings.cohort and not (own and own.resolve() == Path(settings.cohort).resolve())
    ):
        return settings
    if settings.split != Side.test or not (own or trained.get("data")):
        raise UserError(
            f"run={run.path} needs split=test, for its sealed patients, or cohort=FILE, for an external cohort. "
            "Its out-of-fold results are in its metrics.json."
        )
    if own and not own.is_file():
        raise UserError(f"{run.path} was trained on {trained['cohort']}, which isn't there. Give `cohort`.")
    taken = {key: trained[key] for key in OF_THE_COHORT if trained.get(key) is not None}
    taken = {key: value for key, value in taken.items() if not _is_given(settings, key)}
    taken |= {key: str(recorded_path(taken[key])) for key in ("cohort", "readers", "splits") if key in taken}
    typed = OmegaConf.structured(replace(settings, classes=None))
    merged: EvaluateSettings = OmegaConf.to_object(OmegaConf.merge(typed, taken))  # type: ignore[assignment]
    return replace(merged, classes=settings.classes or plan.class_map.spec)


def _is_given(settings: EvaluateSettings, key: str) -> bool:
    """Whether the user changed a setting from its default, in which case it outranks the run's own."""
    return plain(settings)[key] != yaml.safe_load((shipped("conf") / "config.yaml").read_bytes())[key]


def classes_for(run: SavedRun, task: Task, settings: EvaluateSettings) -> ClassMap:
    """The model's classes, which `classes` may map this cohort's labels to."""
    own = run.card.plan.class_map
    if task.label_kind != run.card.task.label_kind:
        raise UserError(
            f"{run.path} predicts {run.card.task.label_kind}, and this cohort has no labelled ones."
        )
    given = ClassMap.build(settings.classes or [])
    if strangers := own.unknown(given.names):
        raise UserError(f"classes: the model has no class {listed(strangers)}. It has {listed(own.names)}.")
    return ClassMap(own.names, {**own.targets, **given.targets})


def run_warnings(run: SavedRun, scored: list[Entry], settings: EvaluateSettings) -> list[str]:
    """What a reader must know before setting these results beside the run's own."""
    warnings = []
    # Ids that a model was trained on get here only by the user's word.
    shared = sorted({entry.patient_id for entry in scored if match_key(entry.patient_id) in run.held_out_by})
    if shared and settings.split != Side.test:
        warnings.append(
            f"The run's own cohort also has the patient ids {listed(shared, 5)}, on other images. "
            "They count as external patients here."
        )
    before = stored_settings(run.path).get("match_um", settings.match_um)
    if run.card.task.matches_points and before != settings.match_um:
        warnings.append(
            f"Points are matched within {settings.match_um:g} µm here, and were within {before:g} µm in the run's "
            f"cross-validation. To compare the two, say match_um={before:g}."
        )
    return warnings


def prediction_methods(run: SavedRun) -> str:
    """Which of a run's models predicted the patients, for the page's methods."""
    card, folds = run.card, len(run.models)
    if any(model.folder.name == FINAL for model in run.models):
        models = "the final model"
    elif folds == 1:
        models = f"the model {run.models[0].folder.name}"
    else:
        models = f"{'the mean' if card.task.spec.averages else 'one'} of the {folds} folds' models"
    return (
        f"The network {card.settings.name} was trained to {aim(card.plan)}, at {card.plan.scale}, on other patients. "
        f"Each patient was predicted by {models}, with nothing fitted or chosen again."
    )


def predict_unseen(
    run: SavedRun, inventory: Inventory, entries: list[Entry], settings: EvaluateSettings, out: Path
) -> Path:
    """Predict these rows for scoring. A patient who shaped the run in any way is an error."""
    _refuse_known_patients(run, inventory, {entry.patient_id for entry in entries}, settings.same_patients)
    trained_mpp = training_pixel_size([run], settings.trained_mpp, inventory, entries)
    reviewed = replace(run.card.plan, class_map=classes_for(run, run.card.task, settings))
    job = PredictionJob(
        out, inventory.reading, FOR_SCORING, None, None, settings.device, reviewed, trained_mpp
    )
    # Otherwise a stranger with the id of one of the run's patients would get only the fold that held that patient out.
    unseen = replace(run, held_out_by={})
    return predict_cohort(
        [unseen], inventory, entries, job, FoldChoice.best, settings.launcher, same_patients=False
    )


def _refuse_known_patients(
    run: SavedRun, inventory: Inventory, patients: set[str], same_patients: bool | None
) -> None:
    trained = run.exposure(inventory, sorted(patients), same_patients)
    if seen := [patient for patient in trained if trained[patient].certain]:
        raise UserError(
            f"{run.path}, or a run that it started from, was trained on patient {listed(seen)} of "
            f"{inventory.cohort.path}, on the same images or on near copies. Remove them, or train again without them."
        )
    doubtful = {patient for patient in trained if trained[patient].possible}
    if tuned_on := stored_settings(run.path).get("tuned_on"):
        search = History({"patients": tuned_on})
        tuned = find_exposure([search], run.path, run.held_out_by, inventory, sorted(patients), same_patients)
        if chose := [patient for patient in tuned if tuned[patient].certain]:
            raise UserError(f"The settings of {run.path} were tuned on patient {listed(chose)}. Remove them.")
        doubtful |= {patient for patient in tuned if tuned[patient].possible}
    if doubtful:
        raise ask_if_same(run.path, doubtful, f"remove them from {inventory.cohort.path}")
