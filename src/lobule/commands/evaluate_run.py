"""A run's predictions for patients it has never seen: the sealed ones, or an external cohort."""

from dataclasses import replace
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from lobule.annotations import ClassMap
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import cohort_ledger
from lobule.cohort.manifest import Entry
from lobule.commands.prediction_folder import predict_cohort
from lobule.errors import UserError, listed
from lobule.inference.card import fingerprints
from lobule.inference.job import Job
from lobule.inference.predictions import FOR_SCORING
from lobule.inference.runs import SavedRun
from lobule.settings import EvaluateSettings, FoldChoice, Side
from lobule.settings.kinds import LabelKind
from lobule.study import study_root
from lobule.tasks import Task

# What the run's own cohort's files mean. None of it can be assumed of another cohort.
OF_THE_COHORT = ("cohort", "data", "readers", "consensus", "masks", "unmarked", "mpp", "splits")


def settings_for(run: SavedRun, settings: EvaluateSettings) -> EvaluateSettings:
    plan, trained = run.card.plan, _config(run)
    settings = replace(settings, task=plan.task, labels=LabelKind(run.card.task.label_kind), icc=run.card.icc)
    own = trained.get("cohort") and _located(trained["cohort"])
    if settings.data.name or (
        settings.cohort and not (own and own.resolve() == Path(settings.cohort).resolve())
    ):
        return settings
    if settings.split != Side.test or not trained:
        raise UserError(
            f"run={run.path} needs split=test, for its sealed patients, or cohort=FILE, for an external cohort. "
            "Its out-of-fold results are in its metrics.json."
        )
    if own and not own.is_file():
        raise UserError(f"{run.path} was trained on {trained['cohort']}, which isn't there. Give `cohort`.")
    taken = {key: trained[key] for key in OF_THE_COHORT if trained.get(key) is not None}
    taken |= {key: str(_located(taken[key])) for key in ("cohort", "readers", "splits") if key in taken}
    typed = OmegaConf.structured(replace(settings, classes=None))
    merged: EvaluateSettings = OmegaConf.to_object(OmegaConf.merge(typed, taken))  # type: ignore[assignment]
    return replace(merged, classes=settings.classes or plan.class_map.spec)


def _config(run: SavedRun) -> dict:
    path = run.path / "config.yaml"
    return yaml.safe_load(path.read_bytes()) if path.is_file() else {}


def _located(text: str) -> Path:
    return Path(text) if Path(text).exists() else study_root() / text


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


def shared_id_warnings(run: SavedRun, entries: list[Entry]) -> list[str]:
    """Other slides of the run's own patients can't be told from strangers who have the same ids."""
    shared = sorted({entry.patient_id for entry in entries if match_key(entry.patient_id) in run.held_out_by})
    return [
        f"The run's own cohort also has the patient ids {listed(shared, 5)}, on other images. "
        "If those are the same people, this is not an external validation."
    ] * bool(shared)


def predict_unseen(
    run: SavedRun, inventory: Inventory, entries: list[Entry], settings: EvaluateSettings, out: Path
) -> Path:
    with cohort_ledger(inventory, study_root(), save=False) as (ledger, _):
        patients = dict.fromkeys(entry.patient_id for entry in entries)
        prints = {patient: fingerprints(inventory, ledger.cohort_id, [patient]) for patient in patients}
    if seen := [
        patient for patient in prints if any(model.has_seen(prints[patient]) for model in run.models)
    ]:
        raise UserError(
            f"{run.path}, or a run that it started from, was trained on patient {listed(seen)} of "
            f"{inventory.cohort.path}, or on the same images. Remove them, or train again without them."
        )
    tuned_on = set(_config(run).get("tuned_on") or ())
    if chose := [patient for patient in prints if tuned_on.intersection(prints[patient]["patients"])]:
        raise UserError(f"The settings of {run.path} were tuned on patient {listed(chose)}. Remove them.")
    reviewed = replace(run.card.plan, class_map=classes_for(run, run.card.task, settings))
    job = Job(out, inventory.reading, FOR_SCORING, None, None, settings.device, reviewed)
    # An external patient's id may by chance be one of the run's own.
    strangers = replace(run, held_out_by={})
    return predict_cohort([strangers], inventory, entries, job, FoldChoice.best, settings.launcher)
