"""Spending a search's budget through the launcher, beside any other command that works on the same search."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import product

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from lobule.console import progress_bar, say
from lobule.errors import UserError
from lobule.files import remove
from lobule.jobs import run_calls
from lobule.jobs.local import run_locally
from lobule.jobs.outcomes import JobLost
from lobule.settings import Launcher
from lobule.settings.launcher import Place
from lobule.settings_text import flattened, plain
from lobule.study import tracking_root
from lobule.tracking import Tracker
from lobule.training.tuning.results import best_of, trial_line, write_search_results
from lobule.training.tuning.search import JOBS, Search
from lobule.training.tuning.space import values_text, with_values
from lobule.training.tuning.storage import study_id
from lobule.training.tuning.tracking import TrialTracking, score_name, search_tags
from lobule.training.tuning.trials import begin, counted, recover, wanted
from lobule.training.tuning.worker import run_trial

# Trials that all start together can't learn from each other.
SLURM_JOBS = 4
MOST_SENT_AT_ONCE = 100
WAIT_SECONDS = 1
# The settings that decide which pretrained weights a network loads.
WEIGHTS_KEYS = ("model.network.encoder", "model.network.weights")


def run_search(search: Search) -> list[FrozenTrial]:
    """Returns the finished trials, of which at least one is complete."""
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
        say(f"Search   {search.name}" + f", with {len(shown)} trials from earlier" * bool(shown))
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
        product(*choices.values()) if choices and learner.settings.launcher.name == Place.slurm else ()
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
    if launcher.name == Place.slurm:
        outcomes = run_calls(calls, replace(launcher, jobs=launcher.jobs or SLURM_JOBS), logs, device)
    else:
        # Even a single worker is a process of its own, so that running out of memory ends only its trial.
        outcomes = run_locally(calls, launcher, device, lambda: None)
    with progress_bar() as bar, closing(outcomes):
        task = bar.add_task("Trials", total=search.trials)
        for _, outcome in outcomes:
            if isinstance(outcome, JobLost):
                lost = outcome
                say(f"Warning  {lost}", style="yellow")
            elif isinstance(outcome, Exception):
                raise outcome
            more, running, finished = look()
            bar.update(task, completed=finished)
            if not (more or running):
                break
    if not lost:
        remove(logs)
    return lost
