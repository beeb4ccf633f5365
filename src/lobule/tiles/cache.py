"""Keeping each patient's tile file in step with its inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.console import tracked
from lobule.digests import digest
from lobule.frame import Box, Window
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
    tiles, built = {}, []
    for patient in tracked(patients, "Tiling"):
        entries = [entry for entry in inventory.cohort.patients[patient] if entry.has_labels(tiling.kind)]
        if not entries:
            continue
        path = folder / f"{file_stem(patient)}.arrow"
        # Readers' agreement on a whole image is learnt too.
        agreement = [
            entry.extra["reader_agreement"] for entry in entries if "reader_agreement" in entry.extra
        ]
        fingerprint = digest(recipe, inventory.fingerprint(entries), *agreement)
        if stored_fingerprint(path) != fingerprint:
            grids = [tile_grid(inventory, entry, tiling.scale) for entry in entries]
            slides = [
                {"slide_id": e.slide_id, **grid._asdict()} for e, grid in zip(entries, grids, strict=True)
            ]
            header = {"fingerprint": fingerprint, "classes": tiling.classes + 1, "slides": slides}
            write_tiles(path, header, _chunks(inventory, entries, grids, tiling))
            built.append(patient)
        tiles[patient] = PatientTiles(path, fingerprint)
    return tiles, built


def tile_grid(inventory: Inventory, entry: Entry, scale: Scale) -> Window:
    facts = inventory.facts[entry.slide_id]
    return Box(*facts.extent).window(scale.downsample_at(facts.mpp))


def _chunks(
    inventory: Inventory, entries: list[Entry], grids: list[Window], tiling: Tiling
) -> Iterator[Chunk]:
    for number, (entry, grid) in enumerate(zip(entries, grids, strict=True)):
        case = inventory.case(entry)
        yield from cut_chunks(number, case, tiling.labels(case), grid, tiling.budget)
