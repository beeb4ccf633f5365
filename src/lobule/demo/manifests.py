"""The demo's manifests, each written when it is first asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from filelock import FileLock

from lobule.annotations import write_geojson, write_shapes
from lobule.console import say
from lobule.demo import extra_slides as artefacts
from lobule.demo import extra_slides as ihc
from lobule.demo import labels
from lobule.demo import labels as readers
from lobule.demo import labels as tdlu
from lobule.demo.cohort import generate_cohort, manifest_row
from lobule.demo.labels import StoredSlide, stored_slides
from lobule.errors import UserError, listed
from lobule.tables import write_table


@dataclass(frozen=True)
class Labels:
    """Annotations of the H&E slides, in files that end with `ending`."""

    ending: str
    shapes: Callable[[StoredSlide], pd.DataFrame]

    def __call__(self, slide: StoredSlide) -> Iterator[dict[str, str]]:
        row = manifest_row(slide.patient, slide.id, self.ending)
        if not (path := slide.folder / row["annotations"]).exists():
            (write_geojson if path.suffix == ".geojson" else write_shapes)(path, self.shapes(slide))
        yield row


Rows = Callable[[StoredSlide], Iterator[dict[str, str]]]
# Each writes the files of a slide that are not there yet, and yields the slide's rows.
DERIVED: dict[str, Rows] = {
    "cells": Labels("cells.geojson", labels.cells),
    "truth": Labels("truth.parquet", labels.truth),
    "nuclei": Labels("nuclei.parquet", labels.nuclei),
    "truth_nuclei": Labels("truth_nuclei.parquet", labels.truth_nuclei),
    "tdlu": Labels("tdlu.geojson", tdlu.in_boxes),
    "truth_tdlu": Labels("truth_tdlu.parquet", tdlu.everywhere),
    "lobules": Labels("lobules.geojson", labels.lobules),
    "compartments": Labels("compartments.parquet", labels.compartments),
    "grades": Labels("grades.geojson", labels.grades),
    "ck5": Labels("ck5.geojson", labels.ck5),
    "tissue": artefacts.marked_copy,
    "ihc": partial(ihc.sections, whole=False),
    "truth_ihc": partial(ihc.sections, whole=True),
}
READS: dict[str, dict[str, Rows]] = {
    "lobules": {"lobule_readers": readers.INVOLUTION_PANEL.reads},
    "grades": {"grade_readers": readers.GRADE_PANEL.reads},
}
MANIFESTS = ("cohort", *DERIVED)


def ensure_manifest(folder: Path, name: str) -> Path:
    """The manifest `name` of the demo in `folder`. What is missing is drawn; what is there is left alone."""
    if name not in MANIFESTS:
        raise UserError(
            f"The demo has no manifest '{name}'. Choose one of {listed(MANIFESTS, len(MANIFESTS))}."
        )
    manifest = folder / f"{name}.csv"
    # The manifest comes last, so that whoever finds it finds everything.
    tables = {**READS.get(name, {}), name: DERIVED[name]} if name in DERIVED else {}
    if manifest.exists() and all((folder / f"{table}.csv").exists() for table in tables):
        return manifest
    with _alone_in(folder.resolve()):
        if not (folder / "cohort.csv").exists():
            say(f"Drawing the synthetic demo cohort into {folder}")
            generate_cohort(folder)
        for table, rows in tables.items():
            if not (path := folder / f"{table}.csv").exists():
                say(f"Adding {path.name} to the synthetic demo")
                found = [row for slide in stored_slides(folder) for row in rows(slide)]
                write_table(path, pd.DataFrame(found, columns=None if table == name else readers.COLUMNS))
    return manifest


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock lies beside the folder, which must be empty when the demo is drawn, and is not left for git.

    Removing it can let a third process in early. That one would only write the same bytes, aside.
    """
    lock = folder.with_name(f".{folder.name}.lock")
    try:
        with FileLock(lock):
            yield
    finally:
        with suppress(OSError):
            lock.unlink()
