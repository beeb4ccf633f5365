"""What a prediction job has written, so that it can resume, and can tell its own files from edited ones."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lobule.digests import digest_files
from lobule.errors import UserError, listed, refuse_newer
from lobule.files import write_text

FORMAT_VERSION = 1
FOLDER = ".records"


@dataclass
class Record:
    """Of one slide's files, or the manifest's. Names are relative to `out`."""

    out: Path
    name: str

    def __post_init__(self) -> None:
        self.path = self.out / FOLDER / f"{self.name}.json"
        self.stored: dict[str, Any] = {"version": FORMAT_VERSION, "files": {}, "replaced": {}}
        if self.path.exists():
            self.stored = json.loads(self.path.read_bytes())
        refuse_newer(self.path, self.stored["version"], FORMAT_VERSION)

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digest_files([self.out / name]) for name in names if (self.out / name).is_file()}

    def is_current(self, fingerprint: str) -> bool:
        """Whether these inputs' files were all put in place. They may have been edited since."""
        return (
            self.stored.get("fingerprint") == fingerprint
            and not self.stored["replaced"]
            and all((self.out / name).is_file() for name in self.stored["files"])
        )

    def refuse_edited(self, also: Iterable[str] = ()) -> None:
        """If any of its files, or of `also`, holds something that the job didn't write."""
        files, replaced = self.stored["files"], self.stored["replaced"]
        found = self._digests(sorted({*files, *replaced, *also}))
        if edited := [name for name in found if found[name] not in (files.get(name), replaced.get(name))]:
            raise UserError(
                f"{listed(self.out / name for name in edited)} was edited, or written by something else, and is "
                "kept as it is. Move it away to have it replaced, or choose another `out`."
            )

    def commit(self, staged: Path, fingerprint: str, row: Any = None) -> None:
        """Move the files of `staged` into `out`. Wherever a kill falls, each file there is known."""
        files = {path.name: digest_files([path]) for path in sorted(staged.iterdir())}
        self.refuse_edited(files)
        replaced = self._digests({*self.stored["files"], *self.stored["replaced"]})
        self.stored |= {"fingerprint": fingerprint, "row": row, "files": files, "replaced": replaced}
        write_text(self.path, json.dumps(self.stored))
        for name in replaced.keys() - files.keys():
            (self.out / name).unlink()
        for name in files:
            (staged / name).replace(self.out / name)
        if replaced:
            self.stored["replaced"] = {}
            write_text(self.path, json.dumps(self.stored))
