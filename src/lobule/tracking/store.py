"""Where MLflow keeps a study's runs, and what to say when it can't."""

import logging
import os
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from lobule.errors import UserError, explained_by
from lobule.files import written_aside
from lobule.tracking.secrets import redacted, redacted_reason

if TYPE_CHECKING:
    from mlflow import MlflowClient


class TrackingFailed(UserError):
    """MLflow's server, database or disk can't be used just now."""


def chosen_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def _failure(error: Exception) -> TrackingFailed:
    uri = chosen_uri()
    remedy = "Check the server and MLFLOW_TRACKING_URI" if uri else "Check the study's disk"
    if isinstance(error, ImportError):
        remedy = "Install that driver (Lobule's extras `postgres` and `s3` have the usual ones)"
    return TrackingFailed(
        f"MLflow at {redacted(uri) or 'mlflow.db'} failed: {redacted_reason(error, uri)}\n"
        f"{remedy}, and run the same command again."
    )


explained = partial(explained_by, _failure)


@explained()
def open_experiment(root: Path, name: str) -> tuple["MlflowClient", str]:
    """A client and the experiment's id: on `MLFLOW_TRACKING_URI` if set, else where a bare `mlflow ui` looks."""
    import sqlalchemy
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    # It would print a traceback, with nothing hidden, for each error that it then raises.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    # MLflow would wait four minutes for a server that is down, and print two links for every run.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    uri, database = chosen_uri(), root / "mlflow.db"
    if uri.startswith(("postgresql", "mysql", "mssql")):
        # MLflow would retry for minutes, with warnings that can quote part of a password.
        sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
    # Two first runs at once would both try to create the tables.
    with FileLock(root / "mlflow.db.lock"):
        if not (uri or database.exists()):
            # Aside, since MLflow refuses a database whose making was cut short.
            with written_aside(database) as aside:
                MlflowClient(f"sqlite:///{aside.as_posix()}")
        client = MlflowClient(uri or f"sqlite:///{database.as_posix()}")
        experiment = _experiment_id(client, name)
        if not uri:
            # MLflow's API makes the location absolute, and a study that is moved would lose its artifacts.
            with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    (f"mlruns/{experiment}", experiment),
                )
    return client, experiment


def _experiment_id(client: "MlflowClient", name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id
