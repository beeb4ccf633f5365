"""Sending a run's unfinished folds to the launcher, and seeing each to its end."""

from contextlib import closing
from functools import partial

from lobule.cohort.splits import Fold
from lobule.console import progress_bar, say
from lobule.errors import UserError
from lobule.evaluation import Tallies, estimate
from lobule.jobs import run_calls, runs_here
from lobule.settings import Launcher
from lobule.training.fold_jobs import run_fold
from lobule.training.fold_tracking import FoldTracking
from lobule.training.schedule import Schedule


def complete_folds(folds: list[Fold], schedule: Schedule, launcher: Launcher, tracking: FoldTracking) -> None:
    """A fold that fails leaves those running beside it to finish. Then its error is raised."""
    waiting = [fold for fold in folds if not tracking.run.is_done(fold)]
    done = {fold: tracking.is_finished(fold) for fold in folds if fold not in waiting}
    try:
        for fold, is_tracked in done.items():
            say(f"{fold.name}   finished earlier")
            if not is_tracked:
                _finish(fold, tracking)
        failures = _launch(waiting, schedule, launcher, tracking)
    except BaseException as error:
        tracking.abandon(error)
        raise
    for name, failure in failures.items():
        if isinstance(failure, UserError):
            raise UserError(
                f"{name}: {failure}\nThe same command keeps what has finished, and does the rest."
            ) from failure
        raise failure


def _launch(
    folds: list[Fold], schedule: Schedule, launcher: Launcher, tracking: FoldTracking
) -> dict[str, Exception]:
    prepared, run, here = tracking.prepared, tracking.run, runs_here(launcher, len(folds))
    calls = [
        partial(run_fold, prepared, fold, schedule, run, partial(tracking.follow, fold) if here else None)
        for fold in folds
    ]
    bar, failures = progress_bar(), {}
    # A fold that runs here draws its own bar.
    bar.disable |= here
    tasks = {fold: bar.add_task(f"Training {fold.name}", total=schedule.steps) for fold in folds}

    def follow() -> None:
        for fold, task in tasks.items():
            bar.update(task, completed=tracking.follow(fold))

    with bar, closing(run_calls(calls, launcher, run.jobs, prepared.settings.device, follow)) as outcomes:
        for index, outcome in outcomes:
            fold = folds[index]
            bar.remove_task(tasks.pop(fold))
            if not isinstance(outcome, Exception):
                say(f"{fold.name}   {_finish(fold, tracking)}")
                continue
            say(f"{fold.name}   failed")
            tracking.fail(fold, outcome)
            failures[fold.name] = outcome
            # The next would most likely fail in the same way, after as long.
            if here:
                break
    return failures


def _finish(fold: Fold, tracking: FoldTracking) -> str:
    """Track the fold's results, and return its line for the terminal."""
    prepared = tracking.prepared
    if not fold.held_out:
        tracking.finish(fold, {})
        return "fitted on all patients outside the test set, and not scored"
    scorer, main = prepared.task.scorer(prepared.plan.class_map), prepared.task.headline[0]
    metrics = estimate(Tallies.load(tracking.run.tallies(fold)), scorer)
    tracking.finish(fold, metrics)
    return f"{main} {metrics[main].text}"
