"""Spending a search's budget through the launcher, and nested cross-validation of a search."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from lobule.cohort.splits import Fold, deal, strata
from lobule.console import progress_bar, say
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.files import digest, remove
from lobule.jobs import run_calls
from lobule.jobs.running import run_locally
from lobule.jobs.worker import JobLost
from lobule.report.document import TABLES
from lobule.settings import Launcher, SplitBy
from lobule.settings.training import LauncherName
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened, plain
from lobule.study import tracking_root
from lobule.tracking import TrackedRun, Tracker, TrackingFailed
from lobule.tracking.runs import KEY_TAG
from lobule.tracking.store import explained
from lobule.training.cross_validation import cross_validate
from lobule.training.learner import Learner
from lobule.training.run_folder import final_fold
from lobule.training.tracking import start_tracking
from lobule.training.tuning.results import best_of, trial_line, write_search_results
from lobule.training.tuning.search import JOBS, Search, Values, values_text, with_values
from lobule.training.tuning.storage import study_id
from lobule.training.tuning.trials import begin, counted, error_of, outcome, recover, run_trial, wanted

# Trials as child runs in MLflow, copied from the study by the process that the user started.

STATUS = {"complete": "FINISHED", "pruned": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


def search_tags(search: Search) -> dict[str, str]:
    """The MLflow tags of a search and its trials."""
    return search.learner.record["tags"] | {"optimistic": "true"}


def score_name(search: Search) -> str:
    """The name of a search's score in MLflow. Under the plain name it would be ranked with honest runs."""
    return f"optimistic_{search.metric}"


@dataclass
class TrialTracking:
    """If MLflow fails, the search goes on without it, and `outage` keeps the error for the end."""

    search: Search
    tracker: Tracker
    parent: TrackedRun
    outage: TrackingFailed | None = None
    logged: set[int] = field(default_factory=set)

    def follow(self, trials: Sequence[FrozenTrial]) -> None:
        try:
            for trial in trials:
                if trial.state.is_finished() and trial.number not in self.logged and not self.outage:
                    # A second command on this search logs the same trials.
                    with self.search.turn():
                        self._log(trial)
                    self.logged.add(trial.number)
        except TrackingFailed as error:
            self.outage = error
            say("Warning  MLflow has failed. The search goes on, and nothing will be lost.", style="yellow")

    @explained()
    def _log(self, trial: FrozenTrial) -> None:
        key = digest(self.parent.id, trial.number)
        ended = f"tags.`{KEY_TAG}` = '{key}' and attributes.status != 'RUNNING'"
        if self.tracker.client.search_runs([self.tracker.experiment], ended, max_results=1):
            return
        tags = search_tags(self.search) | {"outcome": outcome(trial)}
        tags |= {"error": error_of(trial)} if error_of(trial) else {}
        child = self.tracker.start(key, f"trial_{trial.number}", tags, self.parent)
        child.log_params({"model.name": self.search.learner.settings.model.name, **trial.params})
        for point, value in trial.intermediate_values.items():
            child.log_metrics({"score_so_far": value}, point)
        score = trial.value if trial.state == TrialState.COMPLETE else None
        child.log_metrics({score_name(self.search): score, "steps": trial.user_attrs.get("steps")})
        child.end(STATUS[outcome(trial)])


# Spending a search's budget through the launcher, beside any other command that works on the same search.

# Trials that all start together can't learn from each other.
SLURM_JOBS = 4
MOST_SENT_AT_ONCE = 100
WAIT_SECONDS = 1
# The settings that decide which pretrained weights a network loads.
WEIGHTS_KEYS = ("model.network.encoder", "model.network.weights")


def run_search(search: Search) -> list[FrozenTrial]:
    """Run trials until the budget is spent, and return the finished ones, of which at least one is complete."""
    learner = search.learner
    search.claim_folder()
    study, tracker = search.open(), Tracker(tracking_root(), learner.split.cohort_name)
    with ExitStack() as stack:
        with search.turn():
            begin(search, study)
            parent = stack.enter_context(tracker.run(study_id(study), search.name, search_tags(search)))
            shown = {trial.number for trial in study.trials if trial.state.is_finished()}
        space = {key: str(span) for key, span in search.space.items()}
        parent.log_params(flattened(plain(learner.settings) | {"search": space, "metric": search.metric}))
        earlier = f", with {len(shown)} trials from earlier" if shown else ""
        say(f"Search   {search.name}{earlier}")
        tracking = TrialTracking(search, tracker, parent)

        def look() -> tuple[int, int, int]:
            """How many trials may yet start, are running, and have finished."""
            with search.turn():
                recover(search, study)
                trials = study.get_trials(deepcopy=False)
                spending, more = counted(study), wanted(search, study)
            for trial in trials:
                if trial.state.is_finished() and trial.number not in shown:
                    shown.add(trial.number)
                    say(trial_line(search, trial))
            tracking.follow(trials)
            running = sum(trial.state == TrialState.RUNNING for trial in spending)
            return more, running, len(spending) - running

        _spend(search, look)
        trials = _finished(search, study)
        write_search_results(search, trials)
        if tracking.outage:
            say(f"Results  {search.folder} is complete, but not yet in MLflow")
            raise tracking.outage
        parent.log_metrics({score_name(search): best_of(search, trials).value}, len(trials))
        parent.log_results(search.folder, search.results.files)
    return trials


def _finished(search: Search, study: Study) -> list[FrozenTrial]:
    with search.turn():
        return [trial for trial in counted(study) if trial.state.is_finished()]


def _spend(search: Search, look: Callable[[], tuple[int, int, int]]) -> None:
    launcher, in_vain = None, 0
    more, running, finished = look()
    while more or running:
        before, lost = finished, None
        if more:
            count = min(more, MOST_SENT_AT_ONCE)
            launcher = launcher or prepare_launch(search, count)
            lost = _send(search, launcher, count, look)
        else:
            # Another command's last trials may yet win, or be left for this one to recover.
            time.sleep(WAIT_SECONDS)
        more, running, finished = look()
        in_vain = in_vain + 1 if lost and finished == before else 0
        if in_vain > 1:
            raise UserError(f"No trial gets to its end. {lost}")


def prepare_launch(search: Search, trials: int) -> Launcher:
    """Download the weights that trials may need, since Slurm's nodes have no internet, and choose the launcher."""
    learner, space = search.learner, search.space
    learner.download()
    choices = {key: space[key].choices for key in WEIGHTS_KEYS if key in space}
    for chosen in (
        product(*choices.values()) if choices and learner.settings.launcher.name == LauncherName.slurm else ()
    ):
        values = dict(zip(choices, chosen, strict=True))
        try:
            learner.with_settings(with_values(learner.settings, values)).download()
        except UserError as error:
            say(f"Warning  Trials with {values_text(values)} will fail. {error}", style="yellow")
    return learner.launcher(trials)


def _send(
    search: Search, launcher: Launcher, count: int, look: Callable[[], tuple[int, int, int]]
) -> JobLost | None:
    calls, device, lost = [partial(run_trial, search)] * count, search.learner.device, None
    logs = search.folder / JOBS / uuid.uuid4().hex[:8]
    if launcher.name == LauncherName.slurm:
        outcomes = run_calls(calls, replace(launcher, jobs=launcher.jobs or SLURM_JOBS), logs, device)
    else:
        # Even a single worker is a process of its own, so that running out of memory ends only its trial.
        outcomes = run_locally(calls, launcher, device, lambda: None)
    with progress_bar() as bar, closing(outcomes):
        task = bar.add_task("Trials", total=search.trials)
        for _, result in outcomes:
            if isinstance(result, JobLost):
                lost = result
                say(f"Warning  {lost}", style="yellow")
            elif isinstance(result, Exception):
                raise result
            more, running, finished = look()
            bar.update(task, completed=finished)
            if not (more or running):
                break
    if not lost:
        remove(logs)
    return lost


# Nested cross-validation: each fold is scored with settings that were searched for without its patients.


def inner_folds(learner: Learner, outer: Fold) -> list[Fold]:
    """Folds within an outer fold's training patients. Sites and the user's own folds stay whole if two are left."""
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
    """Nested cross-validation: search within each fold's training patients, then train it with its winner."""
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
