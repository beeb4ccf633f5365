"""MLflow runs that can be resumed, that name their code, and that always end with an honest status."""

import re
import socket
import subprocess
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from lobule.errors import UserError
from lobule.files import remove
from lobule.tracking.secrets import redacted
from lobule.tracking.store import TrackingFailed, chosen_uri, explained, open_experiment

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# The tag by which a run is found again.
KEY_TAG = "lobule.key"
LONGEST_PARAM, LONGEST_ERROR = 6000, 2000


@contextmanager
def _one_machine_at_a_time(root: Path) -> Iterator[None]:
    """Refuse to write the study's mlflow.db while another machine does.

    SQLite is safe for several processes of one machine, but not for two machines that share a folder. Each writer
    holds a lock that is named after its machine, and that ends with the process however that ends.
    """
    if chosen_uri() and not chosen_uri().startswith("sqlite"):
        yield
        return
    folder, here = root / ".lobule" / "writers", socket.gethostname()
    mine = folder / f"{uuid.uuid4().hex[:8]}@{here}"
    with ExitStack() as held:
        with FileLock(folder.with_suffix(".lock")):
            for other in folder.glob("*@*"):
                machine = other.name.partition("@")[2]
                if machine != here:
                    _refuse_if_held(other, machine)
            held.callback(remove, mine)
            held.enter_context(FileLock(mine))
        yield


def _refuse_if_held(lock: Path, machine: str) -> None:
    try:
        FileLock(lock, timeout=0).acquire().lock.release()
    except Timeout:
        raise UserError(
            f"A run on {machine} is writing this study's mlflow.db, which a second machine could corrupt. "
            f"Start from {machine} too (launcher=slurm sends the work to nodes), "
            "or set MLFLOW_TRACKING_URI to a server."
        ) from None
    remove(lock)


def code_tags(root: Path) -> dict[str, str]:
    """Tags that say which code made a run: the libraries' versions, and the study's git commit if it has one."""
    tags = {f"version.{name}": version(name) for name in ("lobule", "torch", "monai", "pytorch-lightning")}
    if which("git") and (commit := _git(root, "rev-parse", "--verify", "--quiet", "HEAD")):
        tags["mlflow.source.git.commit"] = commit
        tags["git.uncommitted_changes"] = str(bool(_git(root, "status", "--porcelain", "-uno"))).lower()
    return tags


def _git(root: Path, *arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout.strip()


def _metric_name(name: str) -> str:
    """A metric's name in MLflow, which refuses some signs in a class's name: `f1/CD8+` becomes `f1/CD8_2B`."""
    metric, slash, label = name.partition("/")
    return metric + slash + re.sub(r"[^\w\- ]", lambda found: f"_{ord(found[0]):X}", label)


@dataclass(frozen=True)
class TrackedRun:
    """One run in MLflow, of the study at `root`. Its methods raise `TrackingFailed` if MLflow can't be used."""

    client: "MlflowClient"
    id: str
    root: Path

    @explained()
    def log_params(self, params: Mapping[str, object]) -> None:
        """Log those that the run doesn't have yet, with any passwords hidden."""
        from mlflow.entities import Param

        # MLflow refuses to change a value, and a resumed run may differ in harmless ones such as `workers`.
        logged = self.client.get_run(self.id).data.params
        new = {
            key: redacted(str(value))[:LONGEST_PARAM] for key, value in params.items() if key not in logged
        }
        self.client.log_batch(self.id, params=[Param(*item) for item in new.items()])

    @explained()
    def log_metrics(self, values: Mapping[str, float | None], step: int = 0) -> None:
        """Log the values that are defined."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        defined = {_metric_name(name): value for name, value in values.items() if value is not None}
        self.client.log_batch(self.id, [Metric(name, value, now, step) for name, value in defined.items()])

    @explained()
    def log_dataset(self, name: str, data_hash: str) -> None:
        """Fill MLflow's own Dataset column. No path or patient is logged."""
        from mlflow.entities import Dataset, DatasetInput

        self.client.log_inputs(self.id, [DatasetInput(Dataset(name, data_hash[:8], "lobule", "{}"))])

    @explained()
    def last_step(self, metric: str) -> int:
        """The last step at which the metric was logged, or -1 if it never was."""
        return max((point.step for point in self.client.get_metric_history(self.id, metric)), default=-1)

    @explained()
    def log_artifact(self, path: Path, under: str | None = None) -> None:
        """Copy a file, or all that a folder holds, into the run's artifacts or their subfolder `under`."""
        absolute = str(path.absolute())
        log = self.client.log_artifacts if path.is_dir() else self.client.log_artifact
        # Artifact locations are relative to the study.
        with chdir(self.root):
            log(self.id, absolute, under)

    def log_results(self, folder: Path, names: Iterable[str]) -> None:
        """Copy these files of `folder` into the run's artifacts, under the same relative paths."""
        for name in names:
            self.log_artifact(folder / name, name.rpartition("/")[0] or None)

    @explained()
    def set_tag(self, key: str, value: str) -> None:
        """Add a tag, or replace it."""
        self.client.set_tag(self.id, key, value)

    @explained()
    def end(self, status: str) -> None:
        """End the run as FINISHED, FAILED or KILLED."""
        self.client.set_terminated(self.id, status)

    def end_by(self, error: BaseException) -> None:
        """End the run as failed, with the reason in the tag `error`, or as killed if it was interrupted."""
        # If MLflow is down as well, the first error is the one to report.
        with suppress(TrackingFailed):
            if isinstance(error, Exception):
                reason = redacted(str(error) if isinstance(error, UserError) else repr(error))[:LONGEST_ERROR]
                self.set_tag("error", reason)
            self.end("FAILED" if isinstance(error, Exception) else "KILLED")


class Tracker:
    """One MLflow experiment of the study at `root`, which is created if it is new.

    Each run has a key, so that a job that was killed finds its run again.
    """

    def __init__(self, root: Path, experiment: str) -> None:
        self.root = root
        with _one_machine_at_a_time(root):
            self.client, self.experiment = open_experiment(root, experiment)

    def is_finished(self, key: str) -> bool:
        """Whether the run with this key exists and ended well."""
        found = self._find(key)
        return found is not None and found.info.status == "FINISHED"

    @contextmanager
    def run(
        self, key: str, name: str, tags: Mapping[str, str], parent: TrackedRun | None = None
    ) -> Iterator[TrackedRun]:
        """Start or resume a run, and end it as finished, failed or killed when the block ends."""
        with _one_machine_at_a_time(self.root):
            run = self.start(key, name, tags, parent)
            try:
                yield run
            except BaseException as error:
                run.end_by(error)
                raise
            run.end("FINISHED")

    @explained()
    def start(self, key: str, name: str, tags: Mapping[str, str], parent: TrackedRun | None) -> TrackedRun:
        """Start or resume a run that the caller must end. Unlike those of `run`, such runs can overlap in time."""
        tags = {**tags, KEY_TAG: key, **({"mlflow.parentRunId": parent.id} if parent else {})}
        found = self._find(key)
        run_id = (found or self.client.create_run(self.experiment, None, tags, name)).info.run_id
        self.client.update_run(run_id, "RUNNING", name)
        if found and "error" in found.data.tags:
            self.client.delete_tag(run_id, "error")
        return TrackedRun(self.client, run_id, self.root)

    @explained()
    def _find(self, key: str) -> "Run | None":
        found = self.client.search_runs([self.experiment], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        return found[0] if found else None
