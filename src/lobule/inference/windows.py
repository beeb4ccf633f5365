"""A network's scores over a slide, one window at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.inference.focus import Focus
from lobule.inference.patches import patch_scores
from lobule.inference.predictor import Predictor
from lobule.lanes import in_lanes
from lobule.settings import PATCH_MULTIPLE

BLOCK, TILES_PER_BLOCK = 768, 64

Progress = Callable[[float], None]


class Block(NamedTuple):
    """`scores[inner]` (height, width, channel) has its corner at (column, row); the rest is its surroundings."""

    column: int
    row: int
    scores: np.ndarray
    inner: tuple[slice, slice]


def pixel_blocks(
    predictor: Predictor, focus: Focus, grid: Window, side: int, uncertainty: bool, progress: Progress
) -> Iterator[Block]:
    """Each block is predicted with a margin of half a training patch, and only as far as its tissue reaches.

    Blocks and margins are multiples of the network's stride, so its pooling meets the same pixels wherever the
    seams fall.
    """
    step = PATCH_MULTIPLE
    margin = step * max(2, predictor.plan.patch // 2 // step)

    def predict(place: tuple[int, int, Window]) -> Block | None:
        column, row, block = place
        around, inner = grid.surroundings(Box(column, row, block.width, block.height), margin)
        mask = focus.mask(around, step, step)
        needed = _needed(mask[inner], block, margin, focus.wanted)
        if needed is None:
            return None
        seen = needed._replace(x=needed.x + inner[1].start, y=needed.y + inner[0].start)
        window, kept = around.surroundings(seen, margin)
        top, left = seen.y - kept[0].start, seen.x - kept[1].start
        part = np.s_[top : top + window.height, left : left + window.width]
        found = window_scores(predictor, focus.case.slide.read_window(window), uncertainty)
        if mask.all() and found.shape[1:] == mask.shape:
            return Block(column, row, np.moveaxis(found, 0, 2), inner)
        scores = np.zeros((len(found), *mask.shape), np.float32)
        np.multiply(found, mask[part], out=scores[:, *part])
        return Block(column, row, np.moveaxis(scores, 0, 2), inner)

    places = [place for place in grid.blocks(side) if focus.touches(place[2].padded(margin))]
    for block in in_lanes(predict, places):
        progress(1 / len(places))
        if block:
            yield block


def tile_blocks(
    predictor: Predictor, focus: Focus, tiles: Window, side: int, uncertainty: bool, progress: Progress
) -> Iterator[Block]:
    """For a patch classifier: each pixel of `tiles` is one patch."""
    case = focus.case
    if focus.regions is None and not focus.wanted and not case.tissue.mask.any():
        raise UserError(f"No tissue was found on {case.entry.image}. If it is blank, leave it out.")
    places = [place for place in tiles.blocks(side) if focus.touches(place[2])]
    for column, row, block in places:
        y, x = np.nonzero(focus.mask(block, 1, 0))
        centres = (np.column_stack([x, y]) + 0.5) * block.downsample + block[:2]
        # A classifier has no class for glass, so tiles centred on it are left out, of plain images too.
        kept = case.tissue_within(np.tile(centres, 2)) if focus.regions is None else np.ones(len(x), bool)
        if focus.wanted:
            kept[kept] = [focus.wanted(block.part(*xy, 1, 1)) for xy in zip(x[kept], y[kept], strict=True)]
        progress(1 / len(places))
        if kept.any():
            found = patch_scores(predictor, case, centres[kept], uncertainty)
            scores = np.zeros((block.height, block.width, found.shape[1]), np.float32)
            scores[y[kept], x[kept]] = found
            yield Block(column, row, scores, (slice(0, block.height), slice(0, block.width)))


def _needed(
    mask: np.ndarray, block: Window, margin: int, wanted: Callable[[Window], bool] | None
) -> Box | None:
    """The box round the strips of a block that hold anything to predict."""
    step = PATCH_MULTIPLE
    columns, rows = (
        np.unique(np.flatnonzero(mask.any(axis=axis)) // step * step).tolist() for axis in (0, 1)
    )
    if wanted:
        columns = [x for x in columns if wanted(block.part(x, 0, step, block.height).padded(margin))]
        rows = [y for y in rows if wanted(block.part(0, y, block.width, step).padded(margin))]
    if not (columns and rows):
        return None
    return Box.around((columns[0], rows[0], columns[-1] + step, rows[-1] + step)).within(
        Box(0, 0, block.width, block.height)
    )


def window_scores(predictor: Predictor, pixels: np.ndarray, uncertainty: bool) -> np.ndarray:
    height, width = pixels.shape[:2]
    below, after = (max(-side % PATCH_MULTIPLE, 2 * PATCH_MULTIPLE - side) for side in (height, width))
    padded = cv2.copyMakeBorder(pixels, 0, below, 0, after, cv2.BORDER_REFLECT)
    return predictor.scores(padded[None], uncertainty)[0, :, :height, :width]
