"""Choosing which parts of a slide to store, and cutting them into chunks."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Protocol

import numpy as np

from lobule.cohort.cases import Case
from lobule.digests import digest
from lobule.frame import Window
from lobule.tiles.store import CHUNK, Chunk, stored_bytes

BLOCK = 4 * CHUNK

Place = tuple[int, int, Window]


class Labels(Protocol):
    """What a task knows of one slide."""

    notes: list[str]
    """What the user should know, such as classes that no region of interest covers."""

    def touches(self, window: Window) -> bool:
        """Whether any of the window was reviewed."""

    def classes_in(self, window: Window) -> set[int]:
        """The foreground classes drawn in it."""

    def planes(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        """uint8 (height, width, up to 4): the class, then whatever else the task's loss needs."""


def choose_blocks(case: Case, labels: Labels, grid: Window, budget: float) -> list[tuple[Place, list[Place]]]:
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
    for block, chunks in choose_blocks(case, labels, grid, budget):
        yield from _cut_block(number, case, labels, grid, block, chunks)


def estimate_bytes(case: Case, labels: Labels, grid: Window, budget: float) -> int:
    """The disk that `cut_chunks` would fill, judged by how well one block compresses."""
    blocks = [block for block in choose_blocks(case, labels, grid, budget) if block[1]]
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
    planes = labels.planes(grid, left, top, block.width, block.height)
    for column, row, window in chunks:
        own_planes = planes[row : row + window.height, column : column + window.width]
        yield Chunk(number, left + column, top + row, case.slide.read_window(window), own_planes)


def _is_wanted(case: Case, labels: Labels, window: Window) -> bool:
    return labels.touches(window) and (bool(labels.classes_in(window)) or case.has_tissue(window))
