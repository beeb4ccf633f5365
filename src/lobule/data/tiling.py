"""Cutting slides into tiles at a model's scale, and keeping each patient's file in step with its inputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import zip_longest
from operator import call
from pathlib import Path
from typing import Protocol

import numpy as np

from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.data.store import (
    CHUNK,
    FORMAT_VERSION,
    Chunk,
    PatientTiles,
    stored_bytes,
    stored_fingerprint,
    write_tiles,
)
from lobule.errors import UserError
from lobule.files import digest
from lobule.frame import Box, Window
from lobule.jobs.running import process_map
from lobule.slides import Slide

# Scanners' nominal 0.25 and 0.5 um/px are off by about this much. Resampling for it would only blur.
TOLERANCE = 0.02

BLOCK = 4 * CHUNK

# A column and a row on a grid, and the window that starts there.
Place = tuple[int, int, Window]


@dataclass(frozen=True)
class Scale:
    """The resolution at which a model sees slides.

    Attributes:
        mpp: Microns per pixel, or None for a model that works in pixels.
        pixels: For such a model, the image's pixels per pixel of the model.
    """

    mpp: float | None
    pixels: float = 1.0

    def downsample(self, slide: Slide) -> float:
        """The slide's level-0 pixels per pixel of the model."""
        return self.pixels if self.mpp is None else self.downsample_at(slide.require_mpp())

    def downsample_at(self, mpp: float | None) -> float:
        """The same for an image of this pixel size. Within `TOLERANCE` of a power of two, it is that power."""
        if self.mpp is None or mpp is None:
            return self.pixels
        exact = self.mpp / mpp
        nearest = 2.0 ** round(math.log2(exact))
        return nearest if abs(exact / nearest - 1) <= TOLERANCE else exact

    def pixels_in(self, microns: float) -> float:
        """A length in the model's pixels."""
        if self.mpp is None:
            raise UserError(
                "This task measures in microns. Give the images' pixel size as `mpp`, and leave `scale` in microns."
            )
        return microns / self.mpp

    def __str__(self) -> str:
        return f"{self.mpp:g} µm/px" if self.mpp else f"1/{self.pixels:g} of the images' size (no pixel size)"


class Labels(Protocol):
    """One slide's labels, as a task presents them for tiling."""

    notes: list[str]
    """What the user should know, such as classes that no region of interest covers."""

    def touches(self, window: Window) -> bool:
        """Whether any of the window was reviewed."""

    def classes_in(self, window: Window) -> set[int]:
        """The foreground classes drawn in it."""

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        """uint8 (height, width, up to 4): the class, then whatever else the task's loss needs."""


def _choose_blocks(
    case: Case, labels: Labels, grid: Window, budget: float
) -> list[tuple[Place, list[Place]]]:
    """Blocks with their reviewed chunks, up to `budget` megapixels. Each class takes a block in turn."""
    queues: dict[int, list[Place]] = defaultdict(list)
    wanted = [place for place in grid.blocks(BLOCK) if _is_wanted(case, labels, place[2])]
    for place in sorted(wanted, key=lambda place: digest(place[:2])):
        for index in labels.classes_in(place[2]) or {0}:
            queues[index].append(place)
    turns = zip_longest(*(queues[index] for index in sorted(queues, reverse=True)))
    chosen, pixels = [], 0
    for place in dict.fromkeys(place for turn in turns for place in turn if place):
        if pixels >= budget * 1e6:
            break
        chunks = [chunk for chunk in place[2].blocks(CHUNK) if _is_wanted(case, labels, chunk[2])]
        chosen.append((place, chunks))
        pixels += sum(window.width * window.height for *_, window in chunks)
    return sorted(chosen, key=lambda block: (block[0][1], block[0][0]))


def cut_chunks(number: int, case: Case, labels: Labels, grid: Window, budget: float) -> Iterator[Chunk]:
    """The chunks to store of the patient's slide with this `number`, up to `budget` megapixels."""
    for block, chunks in _choose_blocks(case, labels, grid, budget):
        yield from _cut_block(number, case, labels, grid, block, chunks)


def estimate_bytes(case: Case, labels: Labels, grid: Window, budget: float) -> int:
    """The disk that `cut_chunks` would fill, judged by how well one block compresses."""
    blocks = [block for block in _choose_blocks(case, labels, grid, budget) if block[1]]
    if not blocks:
        return 0
    pixels = [sum(window.width * window.height for *_, window in chunks) for _, chunks in blocks]
    largest = pixels.index(max(pixels))
    sample = sum(map(stored_bytes, _cut_block(0, case, labels, grid, *blocks[largest])))
    return sample * sum(pixels) // pixels[largest]


def _cut_block(
    number: int, case: Case, labels: Labels, grid: Window, place: Place, chunks: list[Place]
) -> Iterator[Chunk]:
    left, top, block = place
    targets = labels.targets(grid, left, top, block.width, block.height)
    for column, row, window in chunks:
        own_targets = targets[row : row + window.height, column : column + window.width]
        yield Chunk(number, left + column, top + row, case.slide.read_window(window), own_targets)


def _is_wanted(case: Case, labels: Labels, window: Window) -> bool:
    return labels.touches(window) and (bool(labels.classes_in(window)) or case.has_tissue(window))


@dataclass(frozen=True)
class Tiling:
    """How a cohort is cut into tiles.

    Attributes:
        budget: The most megapixels stored per slide.
        classes: The number of foreground classes.
        kind: The kind of label that a row needs to be tiled.
        labelling: A fingerprint of all that `labels` depends on besides the case.
    """

    scale: Scale
    budget: float
    classes: int
    kind: str
    labelling: str
    labels: Callable[[Case], Labels]


def update_tiles(
    inventory: Inventory, patients: Sequence[str], tiling: Tiling, folder: Path
) -> tuple[dict[str, PatientTiles], list[str]]:
    """Build the files that are missing or stale. Returns each annotated patient's tiles, and who was built."""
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
    process_map(call, list(stale.values()), "Tiling")
    return {patient: PatientTiles(*file) for patient, file in files.items()}, list(stale)


def tile_grid(inventory: Inventory, entry: Entry, scale: Scale) -> Window:
    """The pixel grid of a row's image at the model's scale."""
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
