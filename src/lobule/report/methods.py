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
from lobule.tasks.plan import Plan

# A run's methods in words, from the settings that it really had.

AIMS = {
    "segmentation": "outline",
    "points": "find cells that are",
    "boxes": "find",
    "grading": "assign the grades",
}
CLASSIFIED = {"images": "images", "areas": "tissue", "points": "cells"}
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
    """`scored` has a row for each patient, and a column for each metric.

    `predicted` are the images whose labels are unreviewed predictions.
    """
    by_readers = plan.labels and (settings.readers or settings.data.readers)
    matching = f"A predicted cell matched a true one, one to one, within {settings.match_um:g} µm."
    sentences = [
        _model(settings, plan),
        split_sentence(settings, split, len(scored), "images"),
        "Labels were the readers' consensus." if by_readers else "",
        _predicted_labels(settings, predicted),
        _training(settings, plan, record["steps"]),
        record.get("hardware", ""),
        _augmentation(settings),
        _loss(settings, plan),
        _choices(settings, plan, curves),
        "Predictions were averaged over four flipped views." if settings.model.flips else "",
        matching if plan.task == "points" else "",
        metrics_sentence(has_auc="auc" in scored),
        f"The analysis used Lobule {record['tags']['version.lobule']} with seed {settings.seed}.",
    ]
    return " ".join(filter(None, sentences))


def in_words(items: list[str] | tuple[str, ...], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def aim(plan: Plan) -> str:
    classes = in_words(plan.class_map.names, "or" if plan.task in ("classification", "points") else "and")
    if plan.task == "classification":
        return f"classify {CLASSIFIED[plan.labels or 'images']} as {classes}"
    return f"{AIMS.get(plan.task, 'predict')} {classes}"


def network_options(network: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}: {PurePath(value).name if isinstance(value, str) else str(value).lower()}"
        for name, value in flattened(network).items()
        if not name.endswith("_target_") and value not in (None, {}, [])
    )


def split_sentence(settings: Settings, split: Split, scored: int, units: str) -> str:
    """`units` are what a patient has several of."""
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
    if sealed := len(split.repeats[0]) - len(split.development):
        text += f" A test set of {counted(sealed, 'further patient')} played no part."
    return text


def metrics_sentence(has_auc: bool) -> str:
    exception = ", except AUC, which was computed within folds and averaged" if has_auc else ""
    return (
        f"Metrics were computed from counts summed over held-out patients{exception}. "
        "Their 95% intervals are from a jackknife over patients, with Student's t."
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


def _loss(settings: Settings, plan: Plan) -> str:
    loss = settings.loss
    if plan.task == "segmentation":
        terms = {
            "a Dice term": loss.dice,
            f"extra weight on objects' {loss.boundary.value}": loss.boundary_weight,
        }
    elif plan.task == "points":
        terms = {"a Hausdorff term": loss.hausdorff}
    elif plan.task == "grading":
        terms = {
            "a term for the readers' agreement": loss.agreement * plan.options.get("reader_agreement", 0)
        }
    else:
        terms = {}
    used = [f"{term} ({weight:g})" for term, weight in terms.items() if weight]
    return f"The loss included {in_words(used)}." if used else ""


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
    if settings.threshold is not None and plan.task == "grading":
        sentences.append(
            f"A patient's grade was percentile {100 * settings.threshold:g} of their lesions' grades."
        )
    elif settings.threshold is not None:
        sentences.append(f"The threshold was fixed at {settings.threshold:g}.")
    return " ".join(sentences)


# A tabular run's methods in words, from the settings that it really had.


def tabular_methods_text(settings: Settings, split: Split, record: dict[str, Any], scored: int) -> str:
    plan, tags, network = record["plan"], record["tags"], settings.model.network
    estimator = "; ".join(filter(None, [network["_target_"].rpartition(".")[2], network_options(network)]))
    sentences = [
        f"The classifier {settings.model.name} ({estimator}) was trained to predict {plan['target']} as "
        f"{in_words(plan['classes'], 'or')}, from {counted(len(plan['features']), 'feature')}.",
        split_sentence(settings, split, scored, "rows"),
        "Each fold's model was fitted on its training patients alone, and gave each row its likeliest class.",
        metrics_sentence(has_auc=True),
        f"The analysis used Lobule {tags['version.lobule']} and scikit-learn {tags['version.scikit-learn']} "
        f"with seed {settings.seed}.",
    ]
    return " ".join(sentences)
