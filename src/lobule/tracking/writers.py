"""SQLite is safe for several processes of one machine, but not for two machines that share a folder."""

import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lobule.errors import UserError
from lobule.files import remove
from lobule.tracking.store import chosen_uri


@contextmanager
def only_machine(root: Path) -> Iterator[None]:
    """Each writer holds a lock named for its machine, which ends with the process however that ends."""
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
