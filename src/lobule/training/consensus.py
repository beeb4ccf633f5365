"""A cohort whose labels are its readers' consensus."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.annotations import IGNORE, Annotations, is_region, write_shapes
from lobule.annotations.ids import unknown_id_advice
from lobule.annotations.table import of_kind
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory, take_inventory
from lobule.cohort.manifest import Cohort, Entry
from lobule.cohort.readers import read_readers
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.evaluation.readers import MISSING, consensus, votes
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks.grading.lesions import AGREEMENT
from lobule.tasks.labelling import classes_of

LEARNERS = ("classification", "grading")


def with_consensus(inventory: Inventory, settings: Settings, task: str) -> tuple[Inventory, str | None]:
    """The cohort relabelled, and the kind of label that the readers gave. What nobody read is left out."""
    given = settings.readers or (
        settings.data.readers and not settings.cohort and study_root() / settings.data.readers
    )
    if not given or task not in LEARNERS or inventory.unreadable:
        return inventory, None
    path = Path(given)
    agreed = _agreed(read_readers(path), settings, task, path)
    slides, objects = (agreed.index.get_level_values(level) for level in (0, 1))
    if strangers := set(slides) - {match_key(entry.slide_id) for entry in inventory.cohort.entries}:
        raise UserError(
            f"{path}: {inventory.cohort.path} has no slide {listed(sorted(strangers))}. Make them agree."
        )
    of_slides = bool((objects == "").all())
    by_slide = {slide: rows.droplevel(0) for slide, rows in agreed.groupby(level=0)}
    entries = []
    kinds: set[str] = set()
    for entry in inventory.cohort.entries:
        own = by_slide.get(match_key(entry.slide_id))
        if own is None:
            entries.append(replace(entry, label=None) if of_slides else replace(entry, annotations=()))
        elif of_slides:
            extra = {**entry.extra, AGREEMENT: own[AGREEMENT].iloc[0]}
            entries.append(replace(entry, label=own["label"].iloc[0], extra=extra))
        else:
            entries.append(_relabelled(inventory, entry, own.drop(index="", errors="ignore"), path, kinds))
    cohort = Cohort(inventory.cohort.path, tuple(entries))
    kind = "images" if of_slides else min(kinds, default="areas")
    return take_inventory(cohort, inventory.reading, study_root()), kind


def _agreed(reads: pd.DataFrame, settings: Settings, task: str, path: Path) -> pd.DataFrame:
    """`label` and the share of readers who gave it, by the keys of slide and object."""
    class_map = classes_of(reads["label"].unique(), settings.classes, task)
    indices = class_map.indices(reads["label"], str(path)).astype(int)
    reads = reads.assign(
        slide_id=reads["slide_id"].map(match_key),
        object_id=reads["object_id"].map(match_key),
        index=np.where((indices > 0) & (indices != IGNORE), indices - 1, MISSING),
    )
    wide = reads.pivot(index=["slide_id", "object_id"], columns="reader", values="index")
    given, size = wide.fillna(MISSING).to_numpy(int), len(class_map.names)
    agreed = consensus(given, size, settings.consensus if task == "grading" else None)
    counts = votes(given, size)
    total = counts.sum(axis=1)
    # One reader agrees with nobody.
    shares = np.where(total > 1, counts[np.arange(len(given)), agreed] / total.clip(min=1), np.nan)
    labels = np.array([*class_map.names, "ignore"])[agreed]
    return pd.DataFrame({"label": labels, AGREEMENT: shares.round(4)}, wide.index)


def _relabelled(inventory: Inventory, entry: Entry, own: pd.DataFrame, path: Path, kinds: set[str]) -> Entry:
    shapes = inventory.case(entry).annotations.shapes
    keys = shapes["id"].map(match_key)
    if unknown := sorted(set(own.index) - set(keys)):
        raise UserError(
            f"{path}: slide {entry.slide_id} has no shape with the id {listed(unknown)}. "
            f"Its ids are {listed(shapes['id'], 5) or 'none'}.{unknown_id_advice(unknown, shapes['id'])}"
        )
    read = keys.isin(own.index)
    kinds.add("points" if len(of_kind(shapes[read], "points")) else "areas")
    unread = shapes["label"].where(shapes["label"].map(is_region), "skip")
    shapes = shapes.assign(
        label=keys.map(own["label"]).where(read, unread), **{AGREEMENT: keys.map(own[AGREEMENT])}
    )
    name = digest(inventory.facts[entry.slide_id].inputs, own.to_json(), shapes["id"][read].tolist())
    file = study_root() / ".lobule" / "consensus" / f"{name}.parquet"
    if not file.exists():
        # An outline that a model drew is accepted by the readers who graded it.
        write_shapes(file, Annotations(shapes, entry.annotations))
    return replace(entry, annotations=(file,))
