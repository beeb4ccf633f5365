"""Nested cross-validation: each fold is scored with settings that were searched for without its patients."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.cohort.stratify import deal, strata
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.flat import flat_metrics
from lobule.files import write_text
from lobule.report.document import TABLES
from lobule.settings import SplitBy
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import as_yaml, flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tables import write_table
from lobule.tracking import Tracker
from lobule.tracking.secrets import redacted
from lobule.training.results import note_optimism
from lobule.training.run_folder import CONFIG, RECORD, SPLITS, claim_run_folder, final_fold
from lobule.training.tuning.problem import NestedRun, Problem
from lobule.training.tuning.results import best_of
from lobule.training.tuning.running import run_search
from lobule.training.tuning.search import Search
from lobule.training.tuning.space import Values, values_text, with_values


def inner_folds(problem: Problem, outer: Fold) -> list[Fold]:
    """Sites and the user's own folds stay whole, where two or more are left."""
    split, patients = problem.split, [patient for patient in outer.training if patient in problem.labelled]
    if len(patients) < 2:
        raise UserError(f"nested: {outer.name} has fewer than two labelled training patients. Raise `folds`.")
    assigned = {patient: split.repeats[outer.repeat][patient] for patient in patients}
    keeps_groups = split.is_users_own or problem.settings.split_by == SplitBy.site
    if not keeps_groups or len(set(assigned.values())) < 2:
        seed = "inner", problem.settings.split_seed, outer.name
        dealt = deal(strata(problem.inventory.cohort.only(patients)), {}, problem.settings.folds, seed)
        assigned = {patient: str(dealt[patient]) for patient in patients}
    return list(replace(split, repeats=[assigned]).folds())


def cross_validate_search(whole: Search, settings: TuneSettings) -> tuple[Path, dict[str, Estimate]]:
    problem, split = whole.problem, whole.problem.split
    searches = {
        fold: replace(whole, folds=inner_folds(problem, fold), within=fold.name, out=None)
        for fold in problem.folds
    }
    if settings.final:
        searches[final_fold(split)] = replace(whole, out=None)
    values = {fold: best_of(search, run_search(search)).params for fold, search in searches.items()}

    settings = replace(settings, storage=None, patients=problem.settings.patients)
    chosen = {fold.name: each for fold, each in values.items()}
    fingerprint = digest(whole.fingerprint, whole.trials, whole.minutes, chosen)
    tags = problem.record["tags"] | {"nested": "true"}
    record = problem.record | {"fingerprint": fingerprint, "tags": tags, "tuning": _methods(whole, chosen)}
    name = f"{file_stem(settings.model.name)}-nested-{fingerprint[:8]}"
    path = Path(settings.out or study_root() / "runs" / split.cohort_name / name)
    tracker = Tracker(tracking_root(), split.cohort_name)
    with (
        claim_run_folder(path, record, settings.overwrite) as folder,
        tracker.run(folder.id, name, tags) as parent,
    ):
        write_text(path / CONFIG, redacted(as_yaml(settings)))
        split.write(path / SPLITS)
        rows = [
            {"fold": fold.name, "search": search.name, **values[fold]} for fold, search in searches.items()
        ]
        write_table(path / TABLES / "winners.csv", pd.DataFrame(rows))
        parent.log_params(flattened(plain(settings) | {"plan": record["plan"]}))
        winners = {fold: with_values(problem.settings, each) for fold, each in values.items()}
        metrics = problem.complete(NestedRun(settings, winners, record, folder, tracker, parent))
        parent.log_metrics(flat_metrics(metrics))
        # Its starting point may be an earlier search's winner.
        note_optimism(path, parent)
        parent.log_results(path, (*problem.results, CONFIG, SPLITS, RECORD))
    return path, metrics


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
