"""Keeping each patient's tile file in step with its inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from operator import call
from pathlib import Path

from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.digests import digest
from lobule.frame import Box, Window
from lobule.jobs.spreading import spread
from lobule.tiles.cutting import Labels, cut_chunks
from lobule.tiles.scale import Scale
from lobule.tiles.store import FORMAT_VERSION, Chunk, PatientTiles, stored_fingerprint, write_tiles


@dataclass(frozen=True)
class Tiling:
    """`labelling` is a fingerprint of all that `labels` depends on besides the case."""

    scale: Scale
    budget: float
    classes: int
    kind: str
    labelling: str
    labels: Callable[[Case], Labels]


def update_tiles(
    inventory: Inventory, patients: Sequence[str], tiling: Tiling, folder: Path
) -> tuple[dict[str, PatientTiles], list[str]]:
    """Each annotated patient's tiles, and the patients whose file had to be built."""
    recipe = digest(
        version("lobule"),
        FORMAT_VERSION,
        vars(tiling.scale),
        tiling.budget,
        tiling.labelling,
        vars(inventory.reading),
    )
    # Two manifests of one cohort, such as two readers', would otherwise keep rebuilding each other's tiles.
    folder /= digest(recipe, inventory.cohort.path.name)[:8]
    files, stale = {}, {}
    for patient in patients:
        entries = [entry for entry in inventory.cohort.patients[patient] if entry.has_labels(tiling.kind)]
        if not entries:
            continue
        # Readers' agreement on a whole image is learnt too.
        agreement = [
            entry.extra["reader_agreement"] for entry in entries if "reader_agreement" in entry.extra
        ]
        fingerprint = digest(recipe, inventory.fingerprint(entries), *agreement)
        path = folder / f"{file_stem(patient)}.arrow"
        files[patient] = path, fingerprint
        if stored_fingerprint(path) != fingerprint:
            stale[patient] = partial(_build, inventory.of_rows(entries), tiling, path, fingerprint)
    spread(call, list(stale.values()), "Tiling")
    return {patient: PatientTiles(*file) for patient, file in files.items()}, list(stale)


def tile_grid(inventory: Inventory, entry: Entry, scale: Scale) -> Window:
    facts = inventory.facts[entry.slide_id]
    return Box(*facts.extent).window(scale.downsample_at(facts.mpp))


def _build(patient: Inventory, tiling: Tiling, path: Path, fingerprint: str) -> None:
    grids = {entry.slide_id: tile_grid(patient, entry, tiling.scale) for entry in patient.cohort.entries}
    slides = [{"slide_id": name, **grid._asdict()} for name, grid in grids.items()]

    def chunks() -> Iterator[Chunk]:
        for number, case in enumerate(map(patient.case, patient.cohort.entries)):
            yield from cut_chunks(
                number, case, tiling.labels(case), grids[case.entry.slide_id], tiling.budget
            )

    write_tiles(path, {"fingerprint": fingerprint, "classes": tiling.classes + 1, "slides": slides}, chunks())
