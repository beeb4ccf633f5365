"""A module per format. Every module in this folder is a reader, as `Reader` describes."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import Protocol, cast

import pandas as pd

from lobule.annotations.source import Source
from lobule.errors import listed

QUPATH_SCRIPT = Path(__file__).parents[1] / "export_annotations.groovy"


class Reader(Protocol):
    """A reader that shares a suffix with others also has `recognises(source) -> bool`."""

    FORMAT: str
    SUFFIXES: tuple[str, ...]

    def read(self, source: Source) -> pd.DataFrame:
        """A `shape_table` in level-0 pixels. Blank ids and labels and invalid outlines are mended later."""


@cache
def all_readers() -> dict[str, Reader]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: cast(Reader, importlib.import_module(f"{__name__}.{name}")) for name in names}


def all_suffixes() -> tuple[str, ...]:
    return tuple(sorted({suffix for reader in all_readers().values() for suffix in reader.SUFFIXES}))


def reader_for(source: Source) -> Reader:
    name = source.path.name.lower()
    if name.endswith((".qpdata", ".qpproj")):
        raise source.error(
            "only QuPath can read its own data files. Export the project's annotations as GeoJSON by running "
            f"{QUPATH_SCRIPT} in QuPath's script editor (Run > Run for project)."
        )
    candidates = [reader for reader in all_readers().values() if name.endswith(reader.SUFFIXES)]
    if not candidates:
        raise source.error(f"not a known annotation format. Known endings: {listed(all_suffixes(), 30)}.")
    if not source.path.stat().st_size:
        raise source.error("the file has no content, as after a failed copy. Copy or export it again.")
    # A reader that can't tell its format by the content takes what the others leave.
    for reader in sorted(candidates, key=lambda reader: not hasattr(reader, "recognises")):
        if not hasattr(reader, "recognises") or reader.recognises(source):
            return reader
    formats = listed(reader.FORMAT for reader in candidates)
    raise source.error(f"its content is none of these formats: {formats}. Export it as one, or as GeoJSON.")
