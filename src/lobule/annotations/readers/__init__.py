"""The annotation formats. Each is one module, as `Reader` describes.

Lobule's own readers are the modules of this package. A study's are those in its `extensions/readers` folder.
"""

import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol, cast

import pandas as pd

from lobule.annotations.source import Source
from lobule.errors import UserError, listed
from lobule.files import digest_files
from lobule.study import extension_files, import_extension

QUPATH_SCRIPT = Path(__file__).parents[1] / "export_annotations.groovy"


class Reader(Protocol):
    """What a reader's module defines: its format's name, the endings of its files, and `read`.

    A reader that shares an ending with others also has `recognises(source) -> bool`.
    """

    FORMAT: str
    SUFFIXES: tuple[str, ...]

    def read(self, source: Source) -> pd.DataFrame:
        """The file's shapes, as a `shape_table` in level-0 pixels. Lobule then fills blanks and mends outlines."""


@cache
def all_readers() -> dict[str, Reader]:
    """The readers that come with Lobule, by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: cast(Reader, importlib.import_module(f"{__name__}.{name}")) for name in names}


def study_readers() -> dict[Path, Reader]:
    """The study's own readers, by their files."""
    readers = {}
    for path in extension_files("readers").values():
        readers[path] = cast(Reader, import_extension(path, needs=("FORMAT", "SUFFIXES", "read")))
        suffixes = readers[path].SUFFIXES
        if not isinstance(suffixes, tuple) or any(not text or text != str(text).lower() for text in suffixes):
            raise UserError(f'{path}: SUFFIXES must be a tuple of endings in lower case, as in (".wkt",).')
    return readers


def readable_suffixes() -> tuple[str, ...]:
    """The file endings of Lobule's readers and of the study's."""
    return _suffixes_of([*study_readers().values(), *all_readers().values()])


def study_reader_digests(annotations: Sequence[Path]) -> list[str]:
    """A hash of each of the study's readers that may read these files, so that caches notice when one is edited."""
    return [
        digest_files([path])
        for path, reader in (study_readers() if annotations else {}).items()
        if any(file.name.lower().endswith(reader.SUFFIXES) for file in annotations)
    ]


def _suffixes_of(readers: Iterable[Reader]) -> tuple[str, ...]:
    return tuple(sorted({suffix for reader in readers for suffix in reader.SUFFIXES}))


def reader_for(source: Source) -> Reader:
    """The reader of a file, chosen by its ending and then by its content. The study's readers are asked first."""
    name = source.path.name.lower()
    if name.endswith((".qpdata", ".qpproj")):
        raise source.error(
            "only QuPath can read its own data files. Export the project's annotations as GeoJSON by running "
            f"{QUPATH_SCRIPT} in QuPath's script editor (Run > Run for project)."
        )
    readers = [*study_readers().values(), *all_readers().values()]
    candidates = [reader for reader in readers if name.endswith(reader.SUFFIXES)]
    if not candidates:
        raise source.error(
            f"not a known annotation format. Known endings: {listed(_suffixes_of(readers), 30)}."
        )
    if not source.path.stat().st_size:
        raise source.error("the file has no content, as after a failed copy. Copy or export it again.")
    # A reader that can't tell its format by the content takes what the others leave.
    for reader in sorted(candidates, key=lambda reader: not hasattr(reader, "recognises")):
        if not hasattr(reader, "recognises") or reader.recognises(source):
            return reader
    formats = listed(reader.FORMAT for reader in candidates)
    raise source.error(f"its content is none of these formats: {formats}. Export it as one, or as GeoJSON.")
