"""Each fold's child run in MLflow, filled from the fold's files by the process that started the run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.digests import digest
from lobule.evaluation import Estimate
from lobule.inference.pyfunc import tracked_model
from lobule.tracking import TrackedRun, Tracker, TrackingFailed
from lobule.training.fold_jobs import read_curves
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder

MOST_OVERLAYS_TRACKED = 50


@dataclass
class FoldTracking:
    """If MLflow fails, training goes on without it, and `outage` keeps the error for the end."""

    prepared: Prepared
    run: RunFolder
    tracker: Tracker
    parent: TrackedRun
    tags: Mapping[str, str]
    outage: TrackingFailed | None = None
    children: dict[str, TrackedRun] = field(default_factory=dict)
    logged_steps: dict[str, int] = field(default_factory=dict)

    def is_finished(self, fold: Fold) -> bool:
        return self.tracker.is_finished(self._key(fold))

    def follow(self, fold: Fold) -> int:
        """Log the rounds that are new, and return the step that the fold has reached."""
        rows = read_curves(fold, self.run)
        if rows and not self.outage:
            with self._outage_noted():
                child = self._child(fold)
                for row in (row for row in rows if row["step"] > self.logged_steps[fold.name]):
                    step = self.logged_steps[fold.name] = int(row["step"])
                    child.log_metrics({name: value for name, value in row.items() if name != "step"}, step)
        return int(rows[-1]["step"]) if rows else 0

    def finish(self, fold: Fold, metrics: Mapping[str, Estimate]) -> None:
        self.follow(fold)
        if self.outage:
            return
        with self._outage_noted():
            child = self._child(fold)
            child.log_metrics({name: metric.value for name, metric in metrics.items()})
            with tracked_model(self.run.model(fold)) as model:
                child.log_artifact(model, "model")
            for entry in self.prepared.pictured(fold)[:MOST_OVERLAYS_TRACKED]:
                child.log_artifact(self.run.overlay(fold, entry), "overlays")
            self.children.pop(fold.name).end("FINISHED")

    def fail(self, fold: Fold, error: Exception) -> None:
        if not self.outage:
            with self._outage_noted():
                self._child(fold).end_by(error)
                del self.children[fold.name]

    def abandon(self, error: BaseException) -> None:
        while self.children and not self.outage:
            self.children.popitem()[1].end_by(error)

    def _key(self, fold: Fold) -> str:
        return digest(self.run.id, fold.name)

    def _child(self, fold: Fold) -> TrackedRun:
        if fold.name not in self.children:
            child = self.tracker.start(self._key(fold), fold.name, self.tags, self.parent)
            child.log_params({"model.name": self.prepared.settings.model.name, "fold": fold.name})
            self.children[fold.name], self.logged_steps[fold.name] = child, child.last_step("loss")
        return self.children[fold.name]

    @contextmanager
    def _outage_noted(self) -> Iterator[None]:
        try:
            yield
        except TrackingFailed as error:
            self.outage = error
            say("Warning  MLflow has failed. Training goes on, and nothing will be lost.", style="yellow")
