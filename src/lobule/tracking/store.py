"""Where MLflow keeps a study's runs."""

import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient


def open_experiment(root: Path, name: str) -> tuple[MlflowClient, str]:
    """A client and the experiment's id: on `MLFLOW_TRACKING_URI` if set, else where a bare `mlflow ui` looks."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    if os.environ.get("MLFLOW_TRACKING_URI"):
        client = MlflowClient()
        return client, _experiment_id(client, name)
    database = root / "mlflow.db"
    # Two first runs at once would both try to create the tables.
    with FileLock(root / "mlflow.db.lock"):
        client = MlflowClient(f"sqlite:///{database.as_posix()}")
        experiment = _experiment_id(client, name)
        # MLflow's API makes the location absolute, and a study that is moved would lose its artifacts.
        with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                (f"mlruns/{experiment}", experiment),
            )
    return client, experiment


def _experiment_id(client: MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id
