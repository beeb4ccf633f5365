"""Writing a manifest that can move with its files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.manifest.entries import Entry
from lobule.cohort.manifest.paths import ManifestFolder
from lobule.cohort.manifest.rows import BETWEEN_FILES, COLUMNS
from lobule.tables import write_table

_ALWAYS = ("patient_id", "image", "annotations")


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    write_table(path, manifest_frame(path, entries))


def manifest_frame(path: Path, entries: Iterable[Entry]) -> pd.DataFrame:
    """The rows of a manifest at `path`, sorted, without optional columns that nobody uses."""
    folder = ManifestFolder(path)
    records = [_record(entry, folder) for entry in entries]
    records.sort(key=lambda record: (record["patient_id"], record["slide_id"], record["image"]))
    frame = pd.DataFrame(records or {name: [] for name in COLUMNS}, dtype=object)
    unused = [name for name in COLUMNS if name not in _ALWAYS and all(not cell for cell in frame[name])]
    return frame.drop(columns=unused)


def _record(entry: Entry, folder: ManifestFolder) -> dict[str, Any]:
    files = [folder.lasting_cell(path) for path in entry.annotations]
    record = {
        "patient_id": entry.patient_id,
        "slide_id": entry.slide_id,
        "image": folder.lasting_cell(entry.image),
        "annotations": ";".join(files),
        "label": entry.label,
        "site": entry.site,
        "mpp": entry.mpp,
        "split": entry.split,
        # With commas, a spreadsheet would read 100,200,300,400 as one number.
        "region": " ".join(map(str, entry.region or ())),
    }
    if any(map(BETWEEN_FILES.search, files)):
        record |= {"annotations": ""} | {f"annotations_{n}": file for n, file in enumerate(files, start=1)}
    for name, value in entry.extra.items():
        record.setdefault(name, folder.lasting_cell(value) if isinstance(value, Path) else value)
    return record
