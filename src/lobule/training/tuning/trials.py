"""A study's trials: which of them spend the budget, and what becomes of those whose worker is gone."""

import math
import time
from pathlib import Path

from filelock import FileLock, Timeout
from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from lobule.files import remove
from lobule.settings.tuning import MOST_TRIALS
from lobule.training.tuning.search import RUNNING, Search
from lobule.training.tuning.space import defaults_in
from lobule.training.tuning.storage import study_id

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
    return trial.user_attrs.get("defaults", False)


def is_repeated(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.FAIL and "error" not in trial.user_attrs and _kills(trial) < MOST_KILLS


def outcome(trial: FrozenTrial) -> str:
    if is_repeated(trial):
        return "interrupted"
    return "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()


def error_of(trial: FrozenTrial) -> str:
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
