"""Nested cross-validation: each fold is scored with settings that were searched for without its patients."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lobule.cohort.splits import Fold
from lobule.cohort.stratify import deal, strata
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.report.document import TABLES
from lobule.settings import SplitBy
from lobule.settings.tuning import TuneSettings
from lobule.training.cross_validation import cross_validate
from lobule.training.learner import Learner
from lobule.training.run_folder import final_fold
from lobule.training.tracking import start_tracking
from lobule.training.tuning.results import best_of
from lobule.training.tuning.running import run_search
from lobule.training.tuning.search import Search
from lobule.training.tuning.space import Values, values_text, with_values


def inner_folds(learner: Learner, outer: Fold) -> list[Fold]:
    """Sites and the user's own folds stay whole, where two or more are left."""
    split, patients = learner.split, [patient for patient in outer.training if patient in learner.patients]
    if len(patients) < 2:
        raise UserError(f"nested: {outer.name} has fewer than two labelled training patients. Raise `folds`.")
    assigned = {patient: split.repeats[outer.repeat][patient] for patient in patients}
    keeps_groups = split.is_users_own or learner.settings.split_by == SplitBy.site
    if not keeps_groups or len(set(assigned.values())) < 2:
        seed = "inner", learner.settings.split_seed, outer.name
        dealt = deal(strata(learner.inventory.cohort.only(patients)), {}, learner.settings.folds, seed)
        assigned = {patient: str(dealt[patient]) for patient in patients}
    return [
        fold
        for fold in replace(split, repeats=[assigned]).folds()
        if any(map(learner.can_score, fold.held_out))
    ]


def cross_validate_search(whole: Search, settings: TuneSettings) -> tuple[Path, dict[str, Estimate]]:
    learner, split = whole.learner, whole.learner.split
    searches = {
        fold: replace(whole, folds=inner_folds(learner, fold), within=fold.name, out=None)
        for fold in learner.folds
    }
    if settings.final:
        searches[final_fold(split)] = replace(whole, out=None)
    values = {fold: best_of(search, run_search(search)).params for fold, search in searches.items()}

    chosen = {fold.name: each for fold, each in values.items()}
    nested = learner.with_settings(replace(settings, storage=None, patients=learner.settings.patients))
    nested.record = learner.record | {
        "fingerprint": digest(whole.fingerprint, whole.trials, whole.minutes, chosen),
        "tags": learner.record["tags"] | {"nested": "true"},
        "tuning": _methods(whole, chosen),
    }
    tuned = {
        fold: learner.with_settings(with_values(learner.settings, each)) for fold, each in values.items()
    }
    winners = [
        {"fold": fold.name, "search": search.name, **values[fold]} for fold, search in searches.items()
    ]
    with start_tracking() as tracking:
        return cross_validate(nested, tracking, tuned, {f"{TABLES}/winners.csv": pd.DataFrame(winners)})


def _methods(search: Search, chosen: Mapping[str, Values]) -> str:
    budget = [
        f"{most} {unit}" for most, unit in ((search.trials, "trials"), (search.minutes, "minutes")) if most
    ]
    ranges = listed((f"{key} ({span})" for key, span in search.space.items()), len(search.space))
    winners = "; ".join(f"{fold}, {values_text(values) or 'the defaults'}" for fold, values in chosen.items())
    return (
        "The values above were the starting point of nested cross-validation. Within each fold's training patients, "
        f"Optuna's TPE sampler{' with successive halving' * search.prune} searched {ranges} for the best "
        f"cross-validated {search.metric}, in up to {' or '.join(budget)}. Each fold's model was then trained with "
        f"its winner: {winners}."
    )
