"""MLflow runs that can be resumed, and that always end with an honest status."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from lobule.tracking.store import open_experiment

KEY_TAG = "lobule.key"
LONGEST_PARAM = 6000


def metric_name(name: str) -> str:
    """Spell out what MLflow refuses in a class name, so `f1/CD8+` is `f1/CD8_2B`."""
    metric, slash, label = name.partition("/")
    return metric + slash + re.sub(r"[^\w\- ]", lambda found: f"_{ord(found[0]):X}", label)


@dataclass(frozen=True)
class TrackedRun:
    client: MlflowClient
    id: str
    root: Path

    def log_params(self, params: Mapping[str, object]) -> None:
        # MLflow refuses to change a value, and a resumed run may differ in harmless ones such as `workers`.
        logged = self.client.get_run(self.id).data.params
        new = [Param(key, str(value)[:LONGEST_PARAM]) for key, value in params.items() if key not in logged]
        self.client.log_batch(self.id, params=new)

    def log_metrics(self, values: Mapping[str, float | None], step: int = 0) -> None:
        now = int(time.time() * 1000)
        defined = {metric_name(name): value for name, value in values.items() if value is not None}
        self.client.log_batch(self.id, [Metric(name, value, now, step) for name, value in defined.items()])

    def log_artifact(self, path: Path, under: str | None = None) -> None:
        absolute = str(path.absolute())
        # Artifact locations are relative to the study.
        with chdir(self.root):
            self.client.log_artifact(self.id, absolute, under)


class Tracker:
    """One experiment. A run is known by a key, so the same job finds its run again after being killed."""

    def __init__(self, root: Path, experiment: str) -> None:
        self.root = root
        self.client, self.experiment = open_experiment(root, experiment)

    def is_finished(self, key: str) -> bool:
        found = self._find(key)
        return found is not None and found.info.status == "FINISHED"

    @contextmanager
    def run(
        self, key: str, name: str, tags: Mapping[str, str], parent: TrackedRun | None = None
    ) -> Iterator[TrackedRun]:
        tags = {**tags, KEY_TAG: key, **({"mlflow.parentRunId": parent.id} if parent else {})}
        run_id = (self._find(key) or self.client.create_run(self.experiment, None, tags, name)).info.run_id
        self.client.update_run(run_id, "RUNNING")
        status = "KILLED"
        try:
            yield TrackedRun(self.client, run_id, self.root)
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            self.client.set_terminated(run_id, status)

    def _find(self, key: str) -> Run | None:
        found = self.client.search_runs([self.experiment], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        return found[0] if found else None
