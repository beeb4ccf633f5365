"""Default slide ids: the file's stem, lengthened only where it repeats."""

from collections import Counter
from collections.abc import Sequence

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest.entries import Entry
from lobule.cohort.manifest.paths import ManifestFolder


def slide_ids(entries: Sequence[Entry], folder: ManifestFolder) -> list[str]:
    """An id per entry, the same in any row order and wherever the study lies. Given ids are kept."""
    ids = [entry.slide_id or entry.image.stem for entry in entries]
    for lengthened in (_with_patient, _with_place, _with_path):
        keys = list(map(match_key, ids))
        counts = Counter(keys)
        if len(counts) == len(ids):
            break
        ids = [
            lengthened(entry, folder) if counts[key] > 1 and not entry.slide_id else current
            for entry, current, key in zip(entries, ids, keys, strict=True)
        ]
    return ids


def _with_patient(entry: Entry, _: ManifestFolder) -> str:
    return f"{entry.patient_id}_{entry.image.stem}"


def _with_place(entry: Entry, folder: ManifestFolder) -> str:
    if entry.region:
        return f"{_with_patient(entry, folder)}_x{entry.region.x}_y{entry.region.y}"
    return "_".join([entry.patient_id, *folder.cell(entry.image).split("/")[-2:-1], entry.image.stem])


def _with_path(entry: Entry, folder: ManifestFolder) -> str:
    parts = [part for part in folder.cell(entry.image).split("/") if part != ".."]
    return "_".join([entry.patient_id, *parts, *map(str, entry.region or ())])
