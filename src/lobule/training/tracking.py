"""A run and its folds in MLflow. With a core to spare this is another process's job, so training never waits for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from lobule.console import say
from lobule.files import digest
from lobule.inference.pyfunc import tracked_model
from lobule.jobs.worker import Background
from lobule.threads import usable_cores
from lobule.tracking import TrackedRun, Tracker, TrackingFailed
from lobule.tracking.view import how_to_open, save_view


class RunTracker:
    """Logs a cross-validated run, with a child run for each fold.

    If MLflow fails in mid-run, training goes on without it, and `finish` raises the error.
    """

    def __init__(self) -> None:
        # These take seconds, which pass while the cohort is read and PyTorch is imported.
        for module in ("mlflow.pyfunc", "mlflow.store.tracking.sqlalchemy_store"):
            import_module(module)
        self.stack = ExitStack()
        self.outage: TrackingFailed | None = None
        self.children: dict[str, TrackedRun] = {}
        self.logged_steps: dict[str, int] = {}

    def start(
        self,
        root: Path,
        experiment: str,
        key: str,
        name: str,
        tags: Mapping[str, str],
        params: Mapping[str, Any],
    ) -> None:
        """Open the run with this key, or carry it on if it was started before.

        Args:
            root: The study.
            tags: For the run and each fold. They include `dataset` and `data_hash`.
            params: The settings, under dotted keys.
        """
        self.tracker, self.key, self.tags = Tracker(root, experiment), key, tags
        self.parent = self.stack.enter_context(self.tracker.run(key, name, tags))
        self.parent.log_params(params)
        self.parent.log_dataset(tags["dataset"], tags["data_hash"])
        save_view(self.tracker.client, self.tracker.experiment)
        self.model_name = params["model.name"]

    def log_curves(self, fold: str, rows: Sequence[Mapping[str, float]]) -> None:
        """Log the rounds that MLflow doesn't have yet."""
        if self.outage or not rows:
            return
        with self._noting_outage():
            child = self._child(fold)
            for row in (row for row in rows if row["step"] > self.logged_steps[fold]):
                step = self.logged_steps[fold] = int(row["step"])
                child.log_metrics({name: value for name, value in row.items() if name != "step"}, step)

    def finish_fold(
        self,
        fold: str,
        curves: Sequence[Mapping[str, float]],
        metrics: Mapping[str, float | None],
        model: Path,
        overlays: Sequence[Path],
    ) -> None:
        """Log a fold's results, unless an earlier command did."""
        if self.outage:
            return
        with self._noting_outage():
            if fold not in self.children and self.tracker.is_finished(digest(self.key, fold)):
                return
            self.log_curves(fold, curves)
            child = self._child(fold)
            child.log_metrics(metrics)
            with tracked_model(model) as loadable:
                child.log_artifact(loadable, "model")
            for overlay in overlays:
                child.log_artifact(overlay, "overlays")
            if not self.outage:
                self.children.pop(fold).end("FINISHED")

    def fail_fold(self, fold: str, error: BaseException) -> None:
        """End a fold's run as failed, with the reason."""
        if not self.outage:
            with self._noting_outage():
                self._child(fold).end_by(error)
                del self.children[fold]

    def finish(
        self, metrics: Mapping[str, float | None], tags: Mapping[str, str], folder: Path, files: Sequence[str]
    ) -> None:
        """Log the whole run's results, and end it."""
        with self.stack:
            if self.outage:
                raise self.outage
            self.parent.log_metrics(metrics)
            for tag in tags.items():
                self.parent.set_tag(*tag)
            self.parent.log_results(folder, files)

    def abandon(self, error: BaseException) -> None:
        """End whatever is still running as failed or killed."""
        while self.children and not self.outage:
            self.children.popitem()[1].end_by(error)
        self.stack.__exit__(type(error), error, None)

    def how_to_open(self) -> str:
        """What the user does to see the experiment's runs in a browser."""
        return how_to_open(self.tracker.root, self.tracker.experiment)

    def _child(self, fold: str) -> TrackedRun:
        if fold not in self.children:
            child = self.tracker.start(digest(self.key, fold), fold, self.tags, self.parent)
            child.log_params({"model.name": self.model_name, "fold": fold})
            self.children[fold], self.logged_steps[fold] = child, child.last_step("loss")
        return self.children[fold]

    @contextmanager
    def _noting_outage(self) -> Iterator[None]:
        try:
            yield
        except TrackingFailed as error:
            if not self.outage:
                say("Warning  MLflow has failed. Training goes on, and nothing will be lost.", style="yellow")
            self.outage = error


def start_tracking() -> Background[RunTracker]:
    """Start the process that will log one run. The sooner a command calls this, the less it waits for MLflow."""
    return Background(RunTracker, threads=min(1, usable_cores() - 1))
