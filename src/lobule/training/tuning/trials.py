"""A search's trials: running one as a job, counting them against the budget, and recovering lost ones."""

import math
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from optuna import Study, Trial, TrialPruned
from optuna.samplers import TPESampler
from optuna.trial import FrozenTrial, TrialState

from lobule.errors import UserError
from lobule.evaluation import Tallies, estimate
from lobule.files import digest, is_disk_full, remove
from lobule.settings.tuning import MOST_TRIALS, Range
from lobule.tracking.secrets import redacted
from lobule.training.learner import Progress
from lobule.training.tuning.search import FIRST_CHECK, PARTS, RUNNING, Search, defaults_in, with_values
from lobule.training.tuning.storage import StorageFailed, explained, study_id

# A study's trials: which of them spend the budget, and what becomes of those whose worker is gone.

HEARTBEAT_SECONDS, SILENT_SECONDS = 60, 600
# A trial that is killed twice most likely needs more memory than there is.
MOST_KILLS = 2
HOPELESS_FAILURES = 5
KILLED = "Its worker was killed, or ran out of memory."


def begin(search: Search, study: Study) -> None:
    """Start with the defaults. If nothing has ever worked, the cause may have been mended, so start again."""
    recover(search, study)
    trials = study.get_trials(deepcopy=False)
    if all(trial.state in (TrialState.FAIL, TrialState.PRUNED) for trial in trials):
        study.set_user_attr("first", len(trials))
        study.enqueue_trial(defaults_in(search.space, search.learner.settings), {"defaults": True})


def counted(study: Study) -> list[FrozenTrial]:
    """The trials that count against the budget."""
    trials = study.get_trials(deepcopy=False)[study.user_attrs.get("first", 0) :]
    return [trial for trial in trials if trial.state != TrialState.WAITING and not is_repeated(trial)]


def wanted(search: Search, study: Study) -> int:
    """How many more trials may start."""
    trials = counted(study)
    failed = [trial for trial in trials if trial.state == TrialState.FAIL]
    hopeless = (
        len(failed) >= HOPELESS_FAILURES
        and any(map(is_defaults, failed))
        and not any(trial.state == TrialState.COMPLETE for trial in trials)
    )
    if hopeless or (trials and _minutes_spent(trials) >= (search.minutes or math.inf)):
        return 0
    return max(0, (search.trials or MOST_TRIALS) - len(trials))


def recover(search: Search, study: Study) -> None:
    """Fail the running trials that nobody runs, and queue each to carry on as a new trial."""
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        if _is_alive(search, trial):
            continue
        attributes = trial.user_attrs
        lost = study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        remove(search.folder / RUNNING / attributes.get("mark", "unmarked"))
        if is_repeated(lost):
            inherited = {
                "defaults": is_defaults(trial),
                "origin": attributes.get("origin", trial.number),
                "kills": _kills(trial),
                "reports": sorted(trial.intermediate_values.items()),
            }
            study.enqueue_trial(trial.system_attrs.get("fixed_params", {}) | trial.params, inherited)
        else:
            remove(scratch_of(search, study, attributes.get("origin", trial.number)))


def scratch_of(search: Search, study: Study, origin: int) -> Path:
    """The finished folds and the checkpoint of a trial, and of those that carry it on."""
    return search.folder / RUNNING / f"{study_id(study)[:8]}-{origin}"


def is_defaults(trial: FrozenTrial) -> bool:
    """Whether this is the trial of the default settings."""
    return trial.user_attrs.get("defaults", False)


def is_repeated(trial: FrozenTrial) -> bool:
    """Whether the trial was interrupted, and another carries it on."""
    return trial.state == TrialState.FAIL and "error" not in trial.user_attrs and _kills(trial) < MOST_KILLS


def outcome(trial: FrozenTrial) -> str:
    """One of complete, pruned, failed, interrupted, running and waiting."""
    if is_repeated(trial):
        return "interrupted"
    return "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()


def error_of(trial: FrozenTrial) -> str:
    """Why a trial failed, or nothing if it didn't."""
    return trial.user_attrs.get("error", KILLED) if outcome(trial) == "failed" else ""


def _kills(trial: FrozenTrial) -> int:
    """Being asked to stop, by Ctrl-C or by Slurm, is no fault of the trial."""
    return trial.user_attrs.get("kills", 0) + ("stopped" not in trial.user_attrs)


def _is_alive(search: Search, trial: FrozenTrial) -> bool:
    """A worker of this folder holds a lock. One that shares only the database is known by its heartbeat."""
    mark = search.folder / RUNNING / trial.user_attrs.get("mark", "unmarked")
    if not mark.is_dir():
        return time.time() - _span(trial)[1] < SILENT_SECONDS
    try:
        with FileLock(mark / "lock", timeout=0):
            return False
    except Timeout:
        return True


def _span(trial: FrozenTrial) -> tuple[float, float]:
    start = trial.user_attrs.get("started") or (
        trial.datetime_start.timestamp() if trial.datetime_start else 0
    )
    return start, trial.user_attrs.get("alive", start)


def _minutes_spent(trials: list[FrozenTrial]) -> float:
    """While any trial ran, so neither a queue nor a pause between two commands counts."""
    spans = [(_span(t)[0], time.time()) if t.state == TrialState.RUNNING else _span(t) for t in trials]
    seconds = reached = 0.0
    for start, end in sorted(spans):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds / 60


# One trial as a job: ask the study for settings, cross-validate them, and tell it. It never touches MLflow.

LONGEST_ERROR = 500


def run_trial(search: Search) -> None:
    """Run one trial, unless other workers have spent the budget."""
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
