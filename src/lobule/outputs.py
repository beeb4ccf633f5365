"""The one owner of output folders. Lobule removes or replaces only a file that it wrote and that is unchanged.

A command's files are written to a hidden staging folder and then committed as an `Output`, whose record in
`.records/` has each file's hash. A file with no record, or with another hash, is the user's.
"""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from os.path import relpath
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lobule.errors import UserError, listed, refuse_newer
from lobule.files import PARTIAL, digest, digest_files, is_disk_full, remove
from lobule.study import study_root

FORMAT_VERSION = 1
RECORDS = ".records"
# The workers of a command that was killed hold its lock for a moment longer.
LOCK_SECONDS = 2
# Lobule 0.3 marked a command's folder with this prefix and the command's name. The mark lists names, but no hashes.
UNHASHED_MARK = ".lobule-"
# What an empty mark stands for.
UNHASHED_NAMES = (
    *("metrics.json", "report.html", "check.json", "splits.csv", "patients.csv"),
    *("consensus.csv", "by_reader.csv", "by_pair.csv"),
)
# Readers take these as the sign that the files beside them are whole, so they arrive last and leave first.
WRITTEN_LAST = ("model.json", "tabular.json", "metrics.json")


class Output:
    """Files that one command writes together into `folder`, such as a report or one slide's predictions.

    Args:
        command: Names their owner, and their record. Another owner's files count as the user's.
        part: Tells apart the outputs of one command, which can then be written by different processes.
    """

    def __init__(self, folder: Path, command: str, part: str = "") -> None:
        self.folder, self.command = folder, command
        self.path = folder / RECORDS / f"{command}{'.' if part else ''}{part}.json"
        self.record: dict[str, Any] = {"version": FORMAT_VERSION, "files": {}, "replaced": {}}
        try:
            with suppress(FileNotFoundError):
                self.record = json.loads(self.path.read_bytes())
            refuse_newer(self.path, self.record["version"], FORMAT_VERSION)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.path} is damaged ({error}), so Lobule can't tell its own files in {folder} from yours. "
                "Restore it, or choose another `out`."
            ) from error

    @classmethod
    def parts(cls, folder: Path, command: str) -> list["Output"]:
        """Every recorded part of a command's output."""
        records = sorted((folder / RECORDS).glob(f"{command}.*.json"))
        return [cls(folder, command, path.stem.removeprefix(f"{command}.")) for path in records]

    @property
    def files(self) -> list[str]:
        """Paths relative to the folder."""
        return list(self.record["files"])

    def is_complete(self, fingerprint: str = "") -> bool:
        """Whether all files for the inputs with this fingerprint are in place. They may have been edited since."""
        return (
            self.record.get("fingerprint") == fingerprint
            and not self.record["replaced"]
            and all((self.folder / name).is_file() for name in self.files)
        )

    def users_files(self, names: Iterable[str] | None = None) -> list[str]:
        """Those of `names`, or of the recorded files, that exist and hold something that Lobule didn't write."""
        found = self._hashes(self._recorded() if names is None else names)
        return [name for name, content in found.items() if not self._is_own(name, content)]

    def refuse_users_files(self, names: Iterable[str] | None = None) -> None:
        """Stop before long work whose results could not be put in place."""
        self._refuse([name for name in self.users_files(names) if not self._is_unhashed(name)])

    def blocked(self, staged: Path) -> list[str]:
        """The files of `staged` whose names are taken by files of the user's that have other content."""
        new = _hash_folder(staged)
        found = self._hashes(self.users_files(new))
        return [name for name in found if found[name] != new[name]]

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield an empty folder to fill, and commit it if the block ends without an error."""
        with staging_folder(self.folder, self.command) as staged:
            yield staged
            self.commit(staged)

    def commit(
        self,
        staged: Path,
        fingerprint: str = "",
        row: Any = None,
        keep_stale: bool = False,
        carries_edits_of: Collection[str] = (),
    ) -> list[Path]:
        """Move the files of `staged` into the folder, and remove this output's earlier files that are stale.

        If one of the user's files is in the way, nothing is changed. The record is written first, so that
        every file is known wherever the process is killed. `row` is kept in the record for the caller.

        Args:
            carries_edits_of: Files whose new version was made from the user's. Theirs is kept, under another name.

        Returns:
            The new names of the files that were kept in that way.
        """
        new = _hash_folder(staged)
        found = self._hashes({*new, *self._recorded()})
        own = {name: content for name, content in found.items() if self._is_own(name, content)}
        # An edited file stays as it is if Lobule has nothing new to say in it.
        users = [name for name in new if name in found and name not in own]
        kept = {name for name in users if new[name] == found[name] or self._is_own(name, new[name])}
        in_the_way = [name for name in users if name not in kept]
        self._refuse(
            [name for name in in_the_way if not (name in carries_edits_of or self._is_unhashed(name))]
        )
        renamed = [(self.folder / name).rename(earlier_name(self.folder / name)) for name in in_the_way]

        files = own | new if keep_stale else new
        self.record |= {"fingerprint": fingerprint, "row": row, "files": files, "replaced": own}
        self._save(staged)
        self._delete(own.keys() - files.keys())
        for name in sorted(new.keys() - kept, key=_is_written_last):
            _move(staged / name, self.folder / name)
        if own:
            self.record["replaced"] = {}
            self._save(staged)
        return renamed

    def remove(self, copy_to: Path | None = None) -> None:
        """Remove the unchanged files and the record. With `copy_to`, all files, edited or not, end up there."""
        found = self._hashes(self._recorded())
        own = [name for name, content in found.items() if self._is_own(name, content)]
        if copy_to and self.path.exists():
            for name in [*found.keys() - set(own), relpath(self.path, self.folder)]:
                copy_file(self.folder / name, copy_to / name)
            for name in sorted(own, key=_is_written_last, reverse=True):
                _move(self.folder / name, copy_to / name)
        self._delete(own)
        self.path.unlink(missing_ok=True)

    def _save(self, staged: Path) -> None:
        # Through the staging folder, so that a kill leaves nothing anywhere else.
        (staged / PARTIAL).write_text(json.dumps(self.record), encoding="utf-8")
        _move(staged / PARTIAL, self.path)

    def _recorded(self) -> set[str]:
        return {*self.record["files"], *self.record["replaced"]}

    def _hashes(self, names: Iterable[str]) -> dict[str, str]:
        """Of those that exist. A folder or a broken link matches no file's hash."""
        paths = {name: self.folder / name for name in sorted(names)}
        return {
            name: digest_files([path]) if path.is_file() else "not a file"
            for name, path in paths.items()
            if os.path.lexists(path)
        }

    def _is_own(self, name: str, content: str) -> bool:
        return content in (self.record["files"].get(name), self.record["replaced"].get(name))

    def _is_unhashed(self, name: str) -> bool:
        """Whether Lobule 0.3 may have written it. Nobody can tell if it was edited, so it is renamed and kept."""
        mark = self.folder / f"{UNHASHED_MARK}{self.command}"
        if name in self._recorded() or not mark.is_file():
            return False
        marked = mark.read_text(encoding="utf-8").splitlines() or UNHASHED_NAMES
        return name in marked or name.partition("/")[0] in marked

    def _refuse(self, names: Collection[str]) -> None:
        if names:
            raise UserError(
                f"{listed(self.folder / name for name in names)} was edited, or written by something else, and is "
                "kept as it is. Move or rename it to let Lobule write its own, or choose another `out`."
            )

    def _delete(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=_is_written_last, reverse=True):
            (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()


@contextmanager
def claim_folder(folder: Path, command: str) -> Iterator[None]:
    """Keep a second process of the same command out of a folder, and clear what a killed one left half-written."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"out: {folder} is a file. Give a folder.")
    try:
        (folder / RECORDS).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / RECORDS / f"{command}.lock", timeout=LOCK_SECONDS):
            for leftover in list((folder / RECORDS).glob(f"{PARTIAL}*-{command}*")):
                remove(leftover)
            yield
    except Timeout:
        raise UserError(
            f"Another process of `lobule {command}` is writing into {folder}. Wait for it, or choose another `out`."
        ) from None
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise UserError(
            f"The disk or your quota is full, while writing into {folder}. What had finished is whole. "
            "Make room, and the same command carries on."
        ) from error


@contextmanager
def staging_folder(folder: Path, command: str) -> Iterator[Path]:
    """A hidden folder on the same disk as `folder`, which is deleted afterwards."""
    staged = folder / RECORDS / f"{PARTIAL}{uuid.uuid4().hex[:8]}-{command}"
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        remove(staged)


@contextmanager
def writing_results(folder: Path, command: str, part: str = "") -> Iterator[Path]:
    """For a command that writes all its files at once: claim the folder, and yield a staging folder to fill."""
    with claim_folder(folder, command), Output(folder, command, part).staging() as staged:
        yield staged


def folder_name(name: str, *sources: str | Path) -> str:
    """`name` with a short hash of where its sources lie, so that files that are named alike get different folders."""
    places = [Path(relpath(Path(source).resolve(), study_root().resolve())).as_posix() for source in sources]
    return f"{name}-{digest(places)[:6]}"


def earlier_name(path: Path) -> Path:
    """An unused name beside `path`: `run.earlier-1` for a folder, and `patients.earlier-1.csv` for a file."""
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    names = (path.with_name(f"{stem}.earlier-{number}{suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def kept_manifest_note(path: Path) -> str:
    """What to tell a user whose edited manifest `commit` has renamed to `path`."""
    return f"Your edits are in the new manifest. The file as you left it is {path}."


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, making the target's folder if need be. Anything but a file is passed over."""
    if source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)


def _hash_folder(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest_files([path]) for path in files}


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # A subfolder may be a link to another disk, which a plain rename can't reach.
    shutil.move(source, target)


def _is_written_last(name: str) -> bool:
    return name.rpartition("/")[2] in WRITTEN_LAST
