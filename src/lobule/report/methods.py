"""A run's methods in words, from the settings that it really had."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from lobule.cohort.manifest import Entry
from lobule.cohort.splits import Split
from lobule.report.glossary import counted
from lobule.settings import Settings, SplitBy
from lobule.settings_text import flattened
from lobule.tasks import load_task
from lobule.tasks.plan import Plan

OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", "sgd": "stochastic gradient descent", "adagrad": "Adagrad"}


def methods_text(
    settings: Settings,
    plan: Plan,
    split: Split,
    record: dict[str, Any],
    curves: pd.DataFrame,
    scored: pd.DataFrame,
    predicted: Sequence[Entry],
) -> str:
    """The methods paragraph of a network's run.

    Args:
        record: The run's run.json, with its `hardware` sentence.
        scored: A row for each patient, and a column for each metric.
        predicted: The images whose labels are unreviewed predictions.
    """
    task = load_task(plan.task, plan.labels)
    by_readers = "readers" in task.spec.settings and (settings.readers or settings.data.readers)
    options = network_options(task.spec.read_options(settings.task_options))
    sentences = [
        _model(settings, plan),
        f"The task's options were {options}." if options else "",
        split_sentence(settings, split, len(scored), "images"),
        "Labels were the readers' consensus." if by_readers else "",
        _predicted_labels(settings, predicted),
        _training(settings, plan, record["steps"]),
        record.get("hardware", ""),
        _augmentation(settings),
        _loss(settings, plan),
        _choices(settings, plan, curves),
        "Predictions were averaged over four flipped views." if settings.model.flips else "",
        task.scoring_sentence(settings),
        metrics_sentence(has_auc="auc" in scored),
        f"The analysis used Lobule {record['tags']['version.lobule']} with seed {settings.seed}.",
    ]
    return " ".join(filter(None, sentences))


def hardware_sentence(folds: list[dict[str, Any]]) -> str:
    """What the folds were trained on, from the hardware.json of each."""

    def words(fold: dict[str, Any]) -> str:
        device = f"{fold['devices']} × {fold['device']}" if fold["devices"] > 1 else f"one {fold['device']}"
        precision = "float32" if fold["precision"] == "float32" else f"mixed {fold['precision']}"
        return f"on {device} in {precision} precision"

    return f"Training ran {in_words(list(dict.fromkeys(map(words, folds))))}."


def in_words(items: list[str] | tuple[str, ...], last: str = "and") -> str:
    """A list as in "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def aim(plan: Plan) -> str:
    """What the model was trained to do, as in "outline ducts and lobules"."""
    task = load_task(plan.task, plan.labels)
    return f"{task.aim} {in_words(plan.class_map.names, task.conjunction)}"


def network_options(network: dict[str, Any]) -> str:
    """The arguments in a description of a network or a loss, as text. Paths are cut to their names."""
    return ", ".join(
        f"{name}: {PurePath(value).name if isinstance(value, str) else str(value).lower()}"
        for name, value in flattened(network).items()
        if not name.endswith("_target_") and value not in (None, {}, [])
    )


def split_sentence(settings: Settings, split: Split, scored: int, units: str) -> str:
    """How `scored` patients were cross-validated. `units` are what a patient has several of, such as images."""
    folds = len(list(split.folds())) // len(split.repeats)
    if settings.split_by != SplitBy.kfold:
        scheme = f"leaving out one {settings.split_by.value} at a time ({folds} folds)"
    else:
        scheme = (
            f"{folds}-fold cross-validation, with {'given' if split.is_users_own else 'stratified'} folds"
        )
    if len(split.repeats) > 1:
        scheme += f", repeated {len(split.repeats)} times"
    text = f"It was assessed on {counted(scored, 'patient')} by {scheme}; all of a patient's {units} were in one fold."
    if settings.only_fold is not None:
        text += f" Only fold {settings.only_fold} was held out and scored."
    if settings.train_fraction < 1:
        text += f" Each fold was trained on {settings.train_fraction:.0%} of its training patients, drawn at random."
    if sealed := len(split.repeats[0]) - len(split.development):
        text += f" A test set of {counted(sealed, 'further patient')} played no part."
    return text


def metrics_sentence(has_auc: bool) -> str:
    """How the metrics and their intervals were computed."""
    exception = (
        ", except AUC, which was computed within folds and averaged by their comparable pairs"
        if has_auc
        else ""
    )
    return (
        f"Metrics were computed from counts summed over held-out patients{exception}. "
        "Their 95% intervals come from a jackknife over patients, with Student's t. For shares they are Wilson's, "
        "and the far limit gets down to a third of the degrees of freedom if patients have many cases. For distances "
        "and errors they are on a log scale."
    )


def _model(settings: Settings, plan: Plan) -> str:
    name, options = settings.model.name, network_options(settings.model.network)
    network = f"{name} ({options})" if options else name
    start = settings.start_from and f", starting from the weights of {PurePath(settings.start_from).name}"
    return f"The network {network} was trained to {aim(plan)}, at {plan.scale}{start or ''}."


def _predicted_labels(settings: Settings, predicted: Sequence[Entry]) -> str:
    if not predicted:
        return ""
    patients = len({entry.patient_id for entry in predicted})
    use = (
        "for training and for scoring" if settings.predicted_truth else "for training, and never for scoring"
    )
    return (
        f"The labels of {counted(len(predicted), 'image')} of {counted(patients, 'patient')} were a model's "
        f"predictions that nobody had reviewed; they were used {use}."
    )


def optimizer_words(settings: Settings) -> str:
    """The optimizer with its learning rate, schedule and weight decay."""
    schedule = (
        "with a warm-up and a cosine decay"
        if settings.lr_decay is None
        else f"multiplied by {settings.lr_decay:g} after each tenth of the steps"
    )
    return (
        f"{OPTIMIZERS[settings.optimizer]} (learning rate {settings.lr:g}, {schedule}; "
        f"weight decay {settings.weight_decay:g})"
    )


def _training(settings: Settings, plan: Plan, steps: int) -> str:
    return (
        f"Each fold's model was trained for {counted(steps, 'step')} on batches of {settings.batch_size} patches of "
        f"{plan.patch} pixels, by {optimizer_words(settings)}."
    )


def _augmentation(settings: Settings) -> str:
    augment = settings.augment
    kinds = {
        "flips": augment.flips,
        f"rotation by up to {augment.rotation:g}°": augment.rotation,
        f"scaling by up to {augment.scale:.0%}": augment.scale,
        "lens distortion": augment.distortion,
        "changes of stain": augment.stain,
        "changes of hue, saturation and contrast": augment.colour,
        "blur": augment.blur,
        "noise": augment.noise,
        "JPEG compression": augment.jpeg,
    }
    used = [kind for kind, strength in kinds.items() if strength]
    return f"Patches were augmented by {in_words(used)}." if used else "Patches were not augmented."


def _loss(settings: Settings, plan: Plan) -> str:
    task, function = load_task(plan.task, plan.labels), settings.loss.function
    terms = [
        f"{term} ({weight:g})" for term, weight in task.loss_terms(plan, settings.loss).items() if weight
    ]
    if function and "loss.function" in task.spec.settings:
        name, options = function["_target_"], network_options(function)
        terms.insert(0, f"{name} ({options})" if options else name)
    return f"The loss included {in_words(terms)}." if terms else ""


def _choices(settings: Settings, plan: Plan, curves: pd.DataFrame) -> str:
    folds = curves["fold"].nunique()
    validated = curves["fold"][curves.filter(like="val_").notna().any(axis="columns")].nunique()
    what = "checkpoint and any threshold were" if settings.threshold is None else "checkpoint was"
    sentences = []
    if validated:
        where = "each fold" if validated == folds else f"{validated} of the {folds} folds"
        sentences.append(f"In {where}, the {what} chosen on patients set aside from the training patients.")
    if validated < folds:
        why = "With too few patients to set any aside" if settings.set_aside else "With no patients set aside"
        where = "Elsewhere" if validated else why
        preset = ", and any threshold was preset" if settings.threshold is None else ""
        sentences.append(f"{where}, the last checkpoint was used{preset}.")
    if settings.threshold is not None:
        sentences.append(load_task(plan.task, plan.labels).threshold_sentence(settings.threshold))
    return " ".join(sentences)
