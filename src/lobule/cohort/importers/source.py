"""What an importer is asked and what it answers, and the user's rule for finding the patient in a path."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import pandas as pd

from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed

# What a source is asked, and what it answers.


@dataclass(frozen=True)
class Request:
    """All paths are absolute."""

    path: Path
    out: Path
    pattern: str | None = None
    annotations: Path | None = None


@dataclass
class Found:
    """A source writes nothing itself, so a refused import leaves nothing behind."""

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


# The user's rule for reading the patient out of an image's path.

EXAMPLES = "pattern='{patient}_*' reads P01 from P01_left.svs, and pattern='{patient}/**' from P01/left.svs"
FIELDS = ("patient", "site", "label")

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*?", "*": "[^/]*?", "?": "[^/]"}


class PathPattern:
    """A template with `{patient}` in it, or else a regular expression with a group."""

    def __init__(self, text: str) -> None:
        self._is_template = "{patient}" in text
        template = text.replace("\\", "/").removeprefix("./")
        self._name_only = "/" not in template
        try:
            self._regex = re.compile(_translated(template), re.I) if self._is_template else re.compile(text)
        except re.error as error:
            raise UserError(
                f"The pattern {text} is not valid: {error.msg}. For example, {EXAMPLES}."
            ) from None
        if "patient" not in self._regex.groupindex and (self._regex.groups != 1 or self._regex.groupindex):
            raise UserError(
                f"The pattern {text} must mark the patient with {{patient}}, or be a regular expression with "
                f"one group or a group (?P<patient>...). For example, {EXAMPLES}."
            )

    def fields(self, relative: PurePosixPath, name: str) -> dict[str, str]:
        """The patient, and any site and label; nothing if there is no match. `name` has no extension."""
        if self._is_template:
            folder = PurePosixPath() if self._name_only else relative.parent
            match = self._regex.fullmatch(str(folder / name)) or self._regex.fullmatch(
                str(folder / relative.name)
            )
        else:
            match = self._regex.search(str(relative))
        groups = (match.groupdict() or {"patient": match[1]}) if match else {}
        fields = {key: value.strip() for key, value in groups.items() if value}
        return fields if fields.get("patient") else {}


def _translated(template: str) -> str:
    parts, named = [], set()
    for piece in re.findall(r"\{\w+\}|\*\*/|\*\*|.", template):
        name = piece[1:-1] if piece.startswith("{") else ""
        if name in named:
            parts.append(f"(?P={name})")
        elif name in FIELDS:
            parts.append(f"(?P<{name}>[^/]+?)")
            named.add(name)
        else:
            parts.append(_WILDCARDS.get("*" if name else piece, re.escape(piece)))
    return "".join(parts)
