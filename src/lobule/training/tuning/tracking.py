"""Trials as child runs in MLflow, copied from the study by the process that the user started."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from optuna.trial import FrozenTrial, TrialState

from lobule.console import say
from lobule.digests import digest
from lobule.tracking import TrackedRun, Tracker, TrackingFailed
from lobule.tracking.runs import KEY_TAG
from lobule.tracking.store import explained
from lobule.training.tuning.search import Search
from lobule.training.tuning.trials import error_of, outcome

STATUS = {"complete": "FINISHED", "pruned": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


def search_tags(search: Search) -> dict[str, str]:
    return search.learner.record["tags"] | {"optimistic": "true"}


def score_name(search: Search) -> str:
    """Not the metric's plain name, under which it would be ranked with honest runs."""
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
