"""Writing files so that nobody sees them half-written."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lobule.errors import UserError

PARTIAL = ".partial-"


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to fill, as a file or a folder, and rename it to `path` on success.

    The sibling keeps the suffix, since some writers choose their format by it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield aside
        aside.replace(path)
    finally:
        remove(aside)


@contextmanager
def sole_writer(lock: Path, activity: str, patience: float = 0) -> Iterator[None]:
    """Hold an output folder's lock. The refusal says that another process is `activity`."""
    try:
        held = FileLock(lock, timeout=patience).acquire()
    except Timeout:
        raise UserError(f"Another process is {activity}. Wait for it, or choose another `out`.") from None
    with held:
        yield


def remove_half_written(folder: Path, *own_subfolders: str) -> None:
    """What a killed writer left. Other subfolders may be other commands', still at work."""
    for pattern in (f"{PARTIAL}*", *(f"{name}/**/{PARTIAL}*" for name in own_subfolders)):
        for leftover in list(folder.glob(pattern)):
            remove(leftover)


def is_disk_full(error: Exception) -> bool:
    """Libraries wrap the system's error in their own, and keep only its words."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with written_aside(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
