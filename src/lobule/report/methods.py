"""A run's methods in words, from the settings that it really had."""

from pathlib import PurePath
from typing import Any

import pandas as pd

from lobule.cohort.splits import Split
from lobule.report.glossary import counted
from lobule.settings import Settings, SplitBy
from lobule.tasks.plan import Plan

AIMS = {
    "segmentation": "outline",
    "points": "find and classify cells as",
    "boxes": "find",
    "classification": "tell apart",
    "grading": "assign the grades",
}
OPTIMIZERS = {"adamw": "AdamW", "sgd": "stochastic gradient descent", "adagrad": "Adagrad"}


def methods_text(
    settings: Settings, plan: Plan, split: Split, record: dict[str, Any], curves: pd.DataFrame, has_auc: bool
) -> str:
    sentences = [
        _model(settings, plan),
        _split(settings, split),
        _training(settings, plan, record["steps"]),
        _augmentation(settings),
        _choices(settings, curves),
        f"A predicted cell matched a true one, one to one, within {settings.match_um:g} µm."
        * (plan.task == "points"),
        "Metrics were computed from counts summed over held-out patients"
        + ", except AUC, which was computed within folds and averaged" * has_auc
        + ". Their 95% intervals are from a jackknife over patients, with Student's t.",
        f"The analysis used Lobule {record['tags']['version.lobule']} with seed {settings.seed}.",
    ]
    return " ".join(filter(None, sentences))


def in_words(items: list[str] | tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _model(settings: Settings, plan: Plan) -> str:
    options = [
        f"{name} {PurePath(value).name if isinstance(value, str) else value}"
        for name, value in settings.model.network.items()
        if not name.startswith("_") and value not in (None, {}, [])
    ]
    return (
        f"The network {settings.model.name}"
        + f" ({', '.join(options)})" * bool(options)
        + f" was trained to {AIMS.get(plan.task, 'predict')} {in_words(plan.class_map.names)}, at {plan.scale}"
        + (
            f", starting from the weights of {PurePath(settings.start_from).name}."
            if settings.start_from
            else "."
        )
    )


def _split(settings: Settings, split: Split) -> str:
    folds, sealed = (
        len(list(split.folds())) // len(split.repeats),
        len(split.repeats[0]) - len(split.development),
    )
    if settings.split_by != SplitBy.kfold:
        scheme = f"leaving out one {settings.split_by.value} at a time ({folds} folds)"
    else:
        scheme = (
            f"{folds}-fold cross-validation, with {'given' if split.is_users_own else 'stratified'} folds"
        )
    return (
        f"It was assessed on {counted(len(split.development), 'patient')} by {scheme}"
        + f", repeated {len(split.repeats)} times" * (len(split.repeats) > 1)
        + "; all of a patient's images were in one fold."
        + f" Only fold {settings.only_fold} was held out and scored." * (settings.only_fold is not None)
        + f" A test set of {counted(sealed, 'further patient')} played no part." * bool(sealed)
    )


def _training(settings: Settings, plan: Plan, steps: int) -> str:
    schedule = (
        "with a warm-up and a cosine decay"
        if settings.lr_decay is None
        else f"multiplied by {settings.lr_decay:g} after each tenth of the steps"
    )
    return (
        f"Each fold's model was trained for {counted(steps, 'step')} on batches of {settings.batch_size} patches of "
        f"{plan.patch} pixels, by {OPTIMIZERS[settings.optimizer]} (learning rate {settings.lr:g}, {schedule}; "
        f"weight decay {settings.weight_decay:g})."
    )


def _augmentation(settings: Settings) -> str:
    augment = settings.augment
    kinds = {
        "flips": augment.flips,
        f"rotation by up to {augment.rotation:g}°": augment.rotation,
        f"scaling by up to {augment.scale:.0%}": augment.scale,
        "lens distortion": augment.distortion,
        "changes of stain": augment.stain,
        "blur": augment.blur,
        "noise": augment.noise,
    }
    used = [kind for kind, strength in kinds.items() if strength]
    return f"Patches were augmented by {in_words(used)}." if used else "Patches were not augmented."


def _choices(settings: Settings, curves: pd.DataFrame) -> str:
    folds = curves["fold"].nunique()
    validated = curves["fold"][curves.filter(like="val_").notna().any(axis="columns")].nunique()
    what = "checkpoint and any threshold were" if settings.threshold is None else "checkpoint was"
    sentences = [
        f"In {'each fold' if validated == folds else f'{validated} of the {folds} folds'}, the {what} chosen on "
        "patients set aside from the training patients." * bool(validated),
        f"{'Elsewhere' if validated else 'With too few patients to set any aside'}, the last checkpoint was used"
        + (", and any threshold was preset." if settings.threshold is None else "."),
    ][: 1 if validated == folds else 2]
    sentences += [] if settings.threshold is None else [f"The threshold was fixed at {settings.threshold:g}."]
    return " ".join(filter(None, sentences))
