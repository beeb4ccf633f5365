"""Cross-validation of any learner: its folds are launched, tracked, and summed up. It can resume at any point."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.console import progress_bar, say
from lobule.errors import UserError
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.evaluation.estimates import flat_metrics
from lobule.files import remove, write_text
from lobule.jobs import run_calls, runs_here
from lobule.jobs.shares import limited_threads
from lobule.jobs.worker import Background, attempt
from lobule.outputs import copy_file
from lobule.report.glossary import optimism
from lobule.settings import Launcher
from lobule.settings_text import as_yaml, flattened
from lobule.study import study_root, tracking_root
from lobule.tables import write_table
from lobule.tracking import TrackingFailed
from lobule.tracking.secrets import redacted
from lobule.training.learner import CURVES, HARDWARE, Learner, Progress
from lobule.training.results import write_run_results
from lobule.training.run_folder import (
    CHECKPOINTS,
    CONFIG,
    RECORD,
    SPLITS,
    RunFolder,
    claim_run_folder,
    final_fold,
)
from lobule.training.tracking import RunTracker

MOST_OVERLAYS_TRACKED = 50
# How long a run that has failed waits for MLflow to be told so.
FAILURE_REPORT_SECONDS = 20


def cross_validate(
    learner: Learner,
    tracking: Background[RunTracker],
    tuned: Mapping[Fold, Learner] | None = None,
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> tuple[Path, dict[str, Estimate]]:
    """Train and score every fold, and return the run's folder and its out-of-fold metrics.

    Args:
        tracking: From `start_tracking`.
        tuned: For nested cross-validation, the learner with each fold's own settings.
        tables: Further tables for the run's folder, by their paths in it.
    """
    settings, split = learner.settings, learner.split
    record: dict[str, Any] = learner.record | {"training_patients": learner.training_patients}
    folds = [*learner.folds, final_fold(split)] if settings.final else learner.folds
    name = f"{file_stem(settings.model.name)}-{'nested-' if tuned else ''}{record['fingerprint'][:8]}"
    path = Path(settings.out or study_root() / "runs" / split.cohort_name / name)
    launcher = learner.launcher(len(folds))
    say(learner.describe(launcher, len(folds)))
    with claim_run_folder(path, record, settings.overwrite) as run:
        with run.output("settings").staging() as staged:
            write_text(staged / CONFIG, redacted(as_yaml(settings)))
            split.write(staged / SPLITS)
        name, params = settings.name or path.resolve().name, flattened(learner.parameters)
        tags = record["tags"] | {"dataset": split.cohort_name, "model": settings.model.name}
        started = tracking.submit(
            RunTracker.start, tracking_root(), split.cohort_name, run.id, name, tags, params
        )
        follower = Follower(tracking, [started])
        try:
            _complete(
                [FoldJob(tuned[fold] if tuned else learner, fold, run) for fold in folds], launcher, follower
            )
            remove(path / CHECKPOINTS)
            results = write_run_results(learner, run, tables or {})
            follower.check(wait=True)
        except BaseException as error:
            with suppress(Exception):
                tracking.submit(RunTracker.abandon, error).result(FAILURE_REPORT_SECONDS)
            raise
        if results.tuned_on:
            say(optimism("this run", results.tuned_on), style="yellow")
        counts = {"patients": len(set(results.tallies.patients)), "folds": len(learner.folds)}
        tags = {"optimistic": str(bool(results.tuned_on)).lower()}
        files = [
            *(name for name in run.output("results").files if not name.startswith("predictions/")),
            CONFIG,
        ]
        try:
            metrics = flat_metrics(results.metrics) | counts
            tracking.submit(
                RunTracker.finish, metrics, tags, path.absolute(), [*files, SPLITS, RECORD]
            ).result()
        except TrackingFailed:
            say(f"Results  {path} is complete, but not yet in MLflow")
            raise
    return path, results.metrics


@dataclass(eq=False)
class FoldJob:
    """One fold, as a job that can run anywhere and be started again. It touches only its own files, never MLflow."""

    learner: Learner
    fold: Fold
    run: RunFolder
    fitted: Any = None

    @property
    def saved(self) -> Path:
        """The trained model with its curves, laid out as in the run, until `finish` commits them."""
        return self.run.work(self.fold) / "trained"

    def __call__(self) -> None:
        self.train()
        self.finish()

    def train(self, on_round: Callable[[], object] = lambda: None) -> None:
        """Fit the model and save it, unless that has been done."""
        fold, run, work = self.fold, self.run, self.run.work(self.fold)
        if run.model_output(fold).is_complete() or run.staged(run.model(fold), self.saved).exists():
            return

        def write_curves(progress: Progress) -> None:
            # The process that started the run follows this file, which may be written on another machine.
            write_table(work / CURVES, pd.DataFrame(progress.curves))
            on_round()

        run.scores_output(fold).remove()
        self.fitted = self.learner.fit(fold, work, write_curves)
        for name, path in ((CURVES, run.curves(fold)), (HARDWARE, run.hardware(fold))):
            copy_file(work / name, run.staged(path, self.saved))
        self.fitted.save(run.staged(run.model(fold), self.saved))

    def finish(self) -> None:
        """Export the model and put it in place, then predict and score the held-out patients with it."""
        fold, run = self.fold, self.run
        if not run.model_output(fold).is_complete():
            # A copy is committed, so that a kill meanwhile leaves the trained model whole.
            with run.model_output(fold).staging() as staged:
                for path in self.saved.rglob("*"):
                    copy_file(path, staged / path.relative_to(self.saved))
                self.learner.export(run.staged(run.model(fold), staged))
        remove(run.work(fold))
        if not run.is_done(fold):
            with run.scores_output(fold).staging() as staged:
                tallies = self.learner.score_saved(fold, self.fitted, run, staged)
                tallies.save(run.staged(run.tallies(fold), staged))
        self.fitted = None

    def curves(self) -> list[dict[str, float]]:
        """A row for each round so far."""
        for path in (self.run.work(self.fold) / CURVES, self.run.curves(self.fold)):
            # There may be none yet, or NFS may just have seen it replaced.
            with suppress(OSError):
                rows = pd.read_csv(path).to_dict("records")
                return [{str(name): value for name, value in row.items() if pd.notna(value)} for row in rows]
        return []


@dataclass
class Follower:
    """Passes the folds' progress and results on to the terminal and to MLflow."""

    tracking: Background[RunTracker]
    calls: list[Future[None]]
    steps: dict[str, int] = field(default_factory=dict)

    def follow(self, job: FoldJob) -> int:
        """Log any new rounds, and return the step that the fold has reached."""
        self.check()
        curves, name = job.curves(), job.fold.name
        if curves and curves[-1]["step"] != self.steps.get(name):
            self.steps[name] = int(curves[-1]["step"])
            self.calls.append(self.tracking.submit(RunTracker.log_curves, name, curves))
        return self.steps.get(name, 0)

    def finish(self, job: FoldJob) -> str:
        """Log a finished fold, and return what the terminal says of it."""
        fold, run, main = job.fold, job.run, job.learner.headline[0]
        metrics = estimate(Tallies.load(run.tallies(fold)), job.learner.scorer) if fold.held_out else {}
        values = {name: metric.value for name, metric in metrics.items()}
        files = run.scores_output(fold).files
        overlays = [(run.path / name).absolute() for name in files if name.startswith("overlays/")]
        model, overlays = run.model(fold).absolute(), overlays[:MOST_OVERLAYS_TRACKED]
        self.calls.append(
            self.tracking.submit(RunTracker.finish_fold, fold.name, job.curves(), values, model, overlays)
        )
        if not fold.held_out:
            return "fitted on all patients outside the test set, and not scored"
        return f"{main} {metrics[main].text}"

    def fail(self, job: FoldJob, error: Exception) -> None:
        self.tracking.submit(RunTracker.fail_fold, job.fold.name, error)

    def check(self, wait: bool = False) -> None:
        """Raise any error so far. Above all, a run that MLflow refuses to open stops before it has cost much."""
        while self.calls and (wait or self.calls[0].done()):
            self.calls.pop(0).result()


def _complete(jobs: list[FoldJob], launcher: Launcher, follower: Follower) -> None:
    """A fold that fails leaves those running beside it to finish. Then its error is raised."""
    follower.check()
    waiting = [job for job in jobs if not job.run.is_done(job.fold)]
    for job in jobs:
        if job not in waiting:
            say(f"{job.fold.name}   finished earlier: {follower.finish(job)}")
    if not waiting:
        return
    launch = _in_this_process if runs_here(launcher, len(waiting)) else _in_other_processes
    failures = {}
    with closing(launch(waiting, launcher, follower)) as outcomes:
        for job, outcome in outcomes:
            if isinstance(outcome, Exception):
                say(f"{job.fold.name}   failed")
                follower.fail(job, outcome)
                failures[job.fold.name] = outcome
            else:
                say(f"{job.fold.name}   {follower.finish(job)}")
    for name, failure in failures.items():
        if isinstance(failure, UserError):
            raise UserError(
                f"{name}: {failure}\nThe same command keeps what has finished, and does the rest."
            ) from failure
        raise failure


Outcomes = Generator[tuple[FoldJob, Exception | None], None, None]


def _in_this_process(jobs: list[FoldJob], launcher: Launcher, follower: Follower) -> Outcomes:
    """Train the folds in turn. Where cores are idle, as beside a GPU, each is scored while the next one trains."""
    spare = jobs[0].learner.spare_cores(launcher) if len(jobs) > 1 else 0
    scoring: list[tuple[FoldJob, Future[None]]] = []

    def scored(wait: bool) -> Iterator[tuple[FoldJob, Exception | None]]:
        while scoring and (wait or scoring[0][1].done()):
            job, future = scoring.pop(0)
            # A GPU may refuse a second process, or have no memory for it. Any other error just comes again.
            yield job, attempt(job.finish) if future.exception() else None

    untrained = [replace(job) for job in jobs]
    with Background(lambda: untrained, spare) as scorer, limited_threads(launcher.threads):
        for number, job in enumerate(jobs):
            error = attempt(partial(job.train, partial(follower.follow, job)))
            if not error and spare and job is not jobs[-1] and job.learner.has_room_to_score():
                job.fitted = None
                scoring.append((job, scorer.submit(_finish_one, number)))
            else:
                error = error or attempt(job.finish)
                yield job, error
            yield from scored(wait=bool(error) or job is jobs[-1])
            # The next would most likely fail in the same way, after as long.
            if error:
                return


def _finish_one(jobs: list[FoldJob], number: int) -> None:
    jobs[number].finish()


def _in_other_processes(jobs: list[FoldJob], launcher: Launcher, follower: Follower) -> Outcomes:
    """Send the folds to local workers or to Slurm, and follow them through their files."""
    for learner in dict.fromkeys(job.learner for job in jobs if not job.run.model(job.fold).exists()):
        learner.download()
    with progress_bar() as bar:
        tasks = {
            number: bar.add_task(f"Training {job.fold.name}", total=job.learner.steps or None)
            for number, job in enumerate(jobs)
        }

        def follow() -> None:
            for number, task in tasks.items():
                bar.update(task, completed=follower.follow(jobs[number]))

        with closing(run_calls(jobs, launcher, jobs[0].run.jobs, jobs[0].learner.device, follow)) as outcomes:
            for number, outcome in outcomes:
                bar.remove_task(tasks.pop(number))
                yield jobs[number], outcome
