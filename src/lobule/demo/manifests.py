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
from lobule.demo.cohort import generate_cohort, manifest_row
from lobule.demo.extra_slides import ihc_sections, marked_copy
from lobule.demo.labels import (
    GRADE_PANEL,
    INVOLUTION_PANEL,
    READ_COLUMNS,
    StoredSlide,
    cell_labels,
    ck5_labels,
    compartment_labels,
    grade_labels,
    lobule_labels,
    nuclei_labels,
    stored_slides,
    tdlu_labels,
    truth_labels,
    truth_nuclei_labels,
    truth_tdlu_labels,
)
from lobule.errors import UserError, listed
from lobule.tables import write_table

Rows = Callable[[StoredSlide], Iterator[dict[str, str]]]
READS: dict[str, dict[str, Rows]] = {
    "lobules": {"lobule_readers": INVOLUTION_PANEL.reads},
    "grades": {"grade_readers": GRADE_PANEL.reads},
}


@dataclass(frozen=True)
class AnnotationWriter:
    """Writes one kind of annotation for an H&E slide, to a file whose name ends with `ending`."""

    ending: str
    shapes: Callable[[StoredSlide], pd.DataFrame]

    def __call__(self, slide: StoredSlide) -> Iterator[dict[str, str]]:
        row = manifest_row(slide.patient, slide.id, self.ending)
        if not (path := slide.folder / row["annotations"]).exists():
            (write_geojson if path.suffix == ".geojson" else write_shapes)(path, self.shapes(slide))
        yield row


# Each writes the files of a slide that are not there yet, and yields the slide's rows.
DERIVED: dict[str, Rows] = {
    "cells": AnnotationWriter("cells.geojson", cell_labels),
    "truth": AnnotationWriter("truth.parquet", truth_labels),
    "nuclei": AnnotationWriter("nuclei.parquet", nuclei_labels),
    "truth_nuclei": AnnotationWriter("truth_nuclei.parquet", truth_nuclei_labels),
    "tdlu": AnnotationWriter("tdlu.geojson", tdlu_labels),
    "truth_tdlu": AnnotationWriter("truth_tdlu.parquet", truth_tdlu_labels),
    "lobules": AnnotationWriter("lobules.geojson", lobule_labels),
    "compartments": AnnotationWriter("compartments.parquet", compartment_labels),
    "grades": AnnotationWriter("grades.geojson", grade_labels),
    "ck5": AnnotationWriter("ck5.geojson", ck5_labels),
    "tissue": marked_copy,
    "ihc": partial(ihc_sections, whole=False),
    "truth_ihc": partial(ihc_sections, whole=True),
}


MANIFESTS = ("cohort", *DERIVED)


def ensure_manifest(folder: Path, name: str) -> Path:
    """The path of the manifest `name` of the demo in `folder`.

    Whatever is missing is drawn first, including the demo itself. Existing files are never changed.
    """
    if name not in MANIFESTS:
        raise UserError(
            f"The demo has no manifest '{name}'. Choose one of {listed(MANIFESTS, len(MANIFESTS))}."
        )
    manifest = folder / f"{name}.csv"
    # The manifest comes last, so that whoever finds it finds everything.
    tables = {**READS.get(name, {}), name: DERIVED[name]} if name in DERIVED else {}
    if manifest.exists() and all((folder / f"{table}.csv").exists() for table in tables):
        return manifest
    with _locked(folder.resolve()):
        if not (folder / "cohort.csv").exists():
            say(f"Drawing the synthetic demo cohort into {folder}")
            generate_cohort(folder)
        for table, rows in tables.items():
            if not (path := folder / f"{table}.csv").exists():
                say(f"Adding {path.name} to the synthetic demo")
                found = [row for slide in stored_slides(folder) for row in rows(slide)]
                write_table(path, pd.DataFrame(found, columns=None if table == name else READ_COLUMNS))
    return manifest


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock on the demo's folder.

    The lock file lies beside the folder, which must be empty when the demo is drawn, and is removed so that git
    doesn't see it. Removing it can let a third process in early, but that would only write the same bytes,
    atomically.
    """
    lock = folder.with_name(f".{folder.name}.lock")
    try:
        with FileLock(lock):
            yield
    finally:
        with suppress(OSError):
            lock.unlink()
