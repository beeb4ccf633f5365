"""Where MLflow keeps a study's runs, and what to say when it can't."""

import logging
import os
import shutil
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from filelock import FileLock
from platformdirs import user_cache_path

from lobule.errors import UserError, explained_by
from lobule.files import atomic_write
from lobule.tracking.secrets import redacted, redacted_reason

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
DEFAULT_EXPERIMENT = "0"


class TrackingFailed(UserError):
    """MLflow's server, database or disk can't be used just now."""


def chosen_uri() -> str:
    """The user's MLflow server or database, or an empty text for the study's own mlflow.db."""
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


# A decorator that turns any error of MLflow's or of a driver's into `TrackingFailed`.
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
    uri = chosen_uri()
    if uri.startswith(DATABASE_SERVERS):
        # MLflow would retry for minutes, with warnings that can quote part of a password.
        sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
    # Two first runs at once would both try to create the tables.
    with FileLock(root / "mlflow.db.lock"):
        uri = uri or _own_database(root.absolute() / "mlflow.db")
        client = MlflowClient(uri)
        experiment = _experiment(client, name)
        if uri.startswith(("sqlite", *DATABASE_SERVERS)):
            _keep_artifacts_in_study(uri, experiment)
    return client, experiment.experiment_id


def _sqlite_uri(database: Path) -> str:
    """The URI of a database file, with signs such as ? and % escaped."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=database.as_posix()).render_as_string()


def _own_database(database: Path) -> str:
    """Make the study's database if it has none, and return its URI."""
    if not database.exists():
        # MLflow takes seconds to make its tables, so each user has them made once.
        empty = user_cache_path("lobule") / f"mlflow-{version('mlflow')}-empty.db"
        # Written under another name first, since MLflow refuses a database that was only half made.
        with atomic_write(database) as aside:
            try:
                shutil.copyfile(empty, aside)
            except OSError:
                _make_tables(aside)
                with suppress(OSError), atomic_write(empty) as copy:
                    shutil.copyfile(aside, copy)
    return _sqlite_uri(database)


def _make_tables(database: Path) -> None:
    from mlflow import MlflowClient

    uri = _sqlite_uri(database)
    _keep_artifacts_in_study(uri, MlflowClient(uri).get_experiment(DEFAULT_EXPERIMENT))


def _experiment(client: "MlflowClient", name: str) -> "Experiment":
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return client.get_experiment(client.create_experiment(name, tags=tags))
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return experiment


def _keep_artifacts_in_study(uri: str, experiment: "Experiment") -> None:
    """Make the experiment's artifact location relative, which MLflow's API can't.

    MLflow fixes it to the working folder of whoever made the experiment. Then a study that is moved would lose its
    artifacts, and a colleague's would be written to that folder. A location that a team chose is left as it is.
    """
    import sqlalchemy

    relative, location = f"mlruns/{experiment.experiment_id}", experiment.artifact_location
    if location.endswith(f"/{relative}") and urlsplit(location).scheme in ("", "file"):
        update = sqlalchemy.text(
            "UPDATE experiments SET artifact_location = :place WHERE experiment_id = :id"
        )
        patience = {"timeout": 60} if uri.startswith("sqlite") else {}
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool, connect_args=patience)
        with engine.begin() as connection:
            connection.execute(update, {"place": relative, "id": int(experiment.experiment_id)})
