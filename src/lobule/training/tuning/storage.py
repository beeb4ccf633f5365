"""Where Optuna keeps a search: a journal in its folder, which is safe on NFS, or a team's database."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy import NullPool

from lobule.errors import UserError, explained_by
from lobule.settings.training import Launcher, LauncherName
from lobule.tracking.secrets import redacted, redacted_reason

JOURNAL = "study.journal"
# Workers get the URI from the environment, since what is sent to Slurm is written to disk.
VARIABLE = "LOBULE_STORAGE"


class StorageFailed(UserError):
    """No fault of the trial that met it."""


class JournalLock:
    """Unlike Optuna's own it ends with its process, and it drops the half line that a kill or a full disk left."""

    def __init__(self, journal: Path) -> None:
        self.journal, self.lock = journal, FileLock(journal.with_name(".journal.lock"))

    def acquire(self) -> bool:
        self.lock.acquire()
        with self.journal.open("r+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            if file.read() not in (b"", b"\n"):
                file.truncate(self.journal.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self.lock.release()


@contextmanager
def chosen_database(given: str | None, launcher: Launcher) -> Iterator[bool]:
    """Whether there is one, in `storage` or in the environment."""
    before = os.environ.get(VARIABLE, "")
    uri = given or before
    if uri and "://" not in uri:
        raise UserError(
            "storage: give a URI such as postgresql://ann@db.example.org/optuna, or leave it out."
        )
    if uri.startswith("sqlite") and launcher.name == LauncherName.slurm:
        raise UserError("storage: several nodes could corrupt an SQLite file. Leave `storage` out.")
    os.environ[VARIABLE] = uri
    try:
        yield bool(uri)
    finally:
        os.environ[VARIABLE] = before


def open_storage(folder: Path, in_database: bool) -> BaseStorage:
    """Optuna's storage for a search: the database that the user named, or else a journal in its folder."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if not in_database:
        return JournalStorage(JournalFileBackend(str(folder / JOURNAL), JournalLock(folder / JOURNAL)))  # type: ignore[arg-type]
    if not os.environ.get(VARIABLE):
        raise StorageFailed(f"A job didn't inherit {VARIABLE}. Add +launcher.sbatch.export=ALL.")
    # No connection is kept, for a forked worker to share or for a restart to break.
    return RDBStorage(os.environ[VARIABLE], {"poolclass": NullPool})


def study_id(study: optuna.Study) -> str:
    """Unlike its name, this differs for a search that was deleted and begun again."""
    if "id" not in study.user_attrs:
        study.set_user_attr("id", uuid.uuid4().hex)
    return study.user_attrs["id"]


def _failure(error: Exception) -> StorageFailed:
    uri = os.environ.get(VARIABLE, "")
    reason = redacted_reason(error.__cause__ or error, uri)
    remedy = "Check the database and `storage`" if uri else "Check the study's disk"
    return StorageFailed(
        f"The search's storage, {redacted(uri) or JOURNAL}, failed: {reason}\n"
        f"{remedy}. Finished trials are kept, and the same command carries on."
    )


explained = partial(explained_by, _failure)
