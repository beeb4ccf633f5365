"""What an importer is given, and what it returns."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed

# What a source is asked, and what it answers.


@dataclass(frozen=True)
class Request:
    """What the user asked to import: the settings of `lobule import`, with absolute paths."""

    path: Path
    out: Path
    pattern: str | None = None
    annotations: Path | None = None


@dataclass
class Found:
    """What an importer found. It writes nothing itself, so a refused import leaves nothing behind."""

    entries: list[Entry] = field(default_factory=list)
    """A blank `slide_id` gets the manifest's default."""
    notes: list[str] = field(default_factory=list)
    tables: dict[Path, pd.DataFrame] = field(default_factory=dict)
    """Converted annotations, to be written beside the manifest."""

    def report(self, what: str, items: Iterable[object]) -> None:
        """Add a note that counts and names the items, if there are any."""
        if names := sorted(map(str, items)):
            self.notes.append(f"{what} ({len(names):,}): {listed(names)}.")


def files_under(folder: Path) -> list[Path]:
    """Every visible file at any depth, shallowest first. Links are followed, but never in a circle."""
    files, seen, folders = [], set(), [folder]
    for current in folders:
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(current) as listing:
                for item in sorted(listing, key=lambda item: item.name):
                    if item.name.startswith((".", "~$", "__MACOSX")):
                        continue
                    if item.is_dir():
                        folders.append(current / item.name)
                    else:
                        files.append(current / item.name)
        except OSError as error:
            raise UserError(f"Cannot list {current}: {error.strerror}. Check its permissions.") from None
    return files
