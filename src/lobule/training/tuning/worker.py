"""One trial as a job: ask the study for settings, cross-validate them, and tell it. It never touches MLflow."""

import math
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna import Study, Trial, TrialPruned
from optuna.samplers import TPESampler
from optuna.trial import TrialState

from lobule.digests import digest
from lobule.errors import UserError
from lobule.evaluation import Tallies, estimate
from lobule.files import is_disk_full, remove
from lobule.settings.tuning import Range
from lobule.tracking.secrets import redacted
from lobule.training.learner import Progress
from lobule.training.tuning.search import FIRST_CHECK, PARTS, RUNNING, Search
from lobule.training.tuning.space import defaults_in, with_values
from lobule.training.tuning.storage import StorageFailed, explained
from lobule.training.tuning.trials import HEARTBEAT_SECONDS, recover, scratch_of, wanted

LONGEST_ERROR = 500


def run_trial(search: Search) -> None:
    """Does nothing if others have spent the budget."""
    study, mark = search.open(), search.folder / RUNNING / uuid.uuid4().hex
    with ExitStack() as held:
        with search.turn():
            recover(search, study)
            if not wanted(search, study):
                return
            mark.mkdir(parents=True)
            held.enter_context(FileLock(mark / "lock"))
            trial = _ask(search, study, mark.name)
            scratch = scratch_of(search, study, trial.user_attrs.get("origin", trial.number))
        with _heartbeat(trial):
            value, state = _attempt(search, trial, scratch)
        with search.turn():
            trial.set_user_attr("alive", time.time())
            study.tell(trial, value, state)
    remove(mark)
    remove(scratch)


def _ask(search: Search, study: Study, mark: str) -> Trial:
    trial = study.ask()
    trial.set_user_attr("mark", mark)
    trial.set_user_attr("started", time.time())
    # Each trial has a sampler of its own, and with one seed they would all draw the same.
    seed = int(digest(search.learner.settings.seed, search.within, trial.number)[:8], 16)
    study.sampler = TPESampler(seed=seed)
    is_defaults = trial.user_attrs.get("defaults")
    for key in defaults_in(search.space, search.learner.settings) if is_defaults else search.space:
        _suggest(trial, key, search.space[key])
    for point, value in trial.user_attrs.get("reports", ()):
        trial.report(value, point)
        trial.should_prune()
    return trial


def _suggest(trial: Trial, key: str, span: Range) -> Any:
    if span.choices:
        return trial.suggest_categorical(key, span.choices)
    suggest = trial.suggest_int if isinstance(span.low, int) else trial.suggest_float
    return suggest(key, span.low, span.high, log=span.log)


def _attempt(search: Search, trial: Trial, scratch: Path) -> tuple[float | None, TrialState]:
    try:
        return _cross_validate(search, trial, scratch), TrialState.COMPLETE
    except TrialPruned:
        return None, TrialState.PRUNED
    except (StorageFailed, SystemExit, KeyboardInterrupt):
        with suppress(StorageFailed), explained():
            trial.set_user_attr("stopped", True)
        raise
    except Exception as error:
        if is_disk_full(error):
            raise StorageFailed(
                f"The disk or your quota is full, in {search.folder}. Finished trials are whole. "
                "Make room, and the same command carries on."
            ) from error
        reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        with explained():
            trial.set_user_attr("error", redacted(" ".join(reason.split()))[:LONGEST_ERROR])
        return None, TrialState.FAIL


def _cross_validate(search: Search, trial: Trial, scratch: Path) -> float:
    learner = search.learner.with_settings(with_values(search.learner.settings, trial.params), search.folds)
    folds, steps, parts = learner.folds, learner.steps, []
    reached = [0, *(point for point, _ in trial.user_attrs.get("reports", ()))]

    def report(point: int, value: float, steps_done: int) -> None:
        if point <= reached[-1]:
            return
        reached.append(point)
        with explained():
            trial.set_user_attr("steps", steps_done)
            trial.report(value, point)
            is_behind = search.prune and point < PARTS * len(folds) and trial.should_prune()
        # The defaults run to the end, since they are what the winner has to beat.
        if is_behind and not trial.user_attrs.get("defaults"):
            raise TrialPruned

    def watch(progress: Progress) -> None:
        step = int(progress.curves[-1]["step"])
        point = PARTS * step // steps
        is_due = step < steps and any(
            reached[-1] < check <= point for check in (FIRST_CHECK, 2 * FIRST_CHECK)
        )
        if is_due and math.isfinite(value := progress.score()):
            report(point, search.sign * value, step)

    for done, fold in enumerate(folds, 1):
        kept = scratch / f"{fold.name}.npz"
        watcher = watch if search.prune and search.checks_within_folds and done == 1 else lambda _: None
        if not kept.exists():
            work = scratch / fold.name
            work.mkdir(parents=True, exist_ok=True)
            learner.score(fold, learner.fit(fold, work, watcher), work).save(kept)
            remove(work)
        parts.append(Tallies.load(kept))
        score = estimate(Tallies.joined(parts), learner.scorer).get(search.metric)
        if score and score.value is not None:
            report(PARTS * done, score.value, steps * done)
    if not score or score.value is None:
        raise UserError(f"{search.metric} is undefined on these folds. Choose another `metric`.")
    with explained():
        trial.set_user_attr("steps", steps * len(folds))
        trial.set_user_attr("estimate", list(score))
    return score.value


@contextmanager
def _heartbeat(trial: Trial) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(StorageFailed), explained():
                trial.set_user_attr("alive", time.time())

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
