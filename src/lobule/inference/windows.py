"""Which parts of a slide are predicted, and a network's scores over them, a window or a patch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lobule.annotations.geometry import PolygonPainter, polygon_parts
from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.inference.predictor import Predictor
from lobule.settings import PATCH_MULTIPLE
from lobule.threads import thread_map

# Patches whose centres share a square of this side are cut from one read.
READ_SIDE = 1024
PIXELS_AT_ONCE = 2**17

BLOCK, TILES_PER_BLOCK = 768, 64

Progress = Callable[[float], None]


@dataclass(frozen=True)
class InferenceRegion:
    """The part of an image that is predicted: by default a whole slide's tissue, or all of a plain image.

    Attributes:
        regions: Outlines to predict within instead.
        skips_glass: False for a model that finds the tissue itself.
        wanted: Narrows the region further to save time, as cross-validation does to what was reviewed.
    """

    case: Case
    regions: np.ndarray | None = None
    skips_glass: bool = True
    wanted: Callable[[Window], bool] | None = None

    @cached_property
    def _painter(self) -> PolygonPainter:
        return PolygonPainter(polygon_parts(self.regions)[0])

    def mask(self, window: Window, step: int, reach: int) -> np.ndarray:
        """For each of the window's pixels, whether it is predicted.

        The tissue finder is rough, so squares of `step` pixels are kept if it finds tissue within `reach`.
        """
        if self.regions is not None:
            return self._painter.paint(window) > 0
        if not (self.skips_glass and self.case.slide.whole_slide):
            return np.ones((window.height, window.width), bool)
        y, x = np.mgrid[: window.height : step, : window.width : step]
        corners = np.stack([x - reach, y - reach, x + step + reach, y + step + reach], axis=-1)
        found = self.case.tissue_within(corners.reshape(-1, 4) * window.downsample + [window.x, window.y] * 2)
        return found.reshape(x.shape).repeat(step, 0).repeat(step, 1)[: window.height, : window.width]

    @cached_property
    def _is_blank(self) -> bool:
        return self.case.slide.whole_slide and not self.case.tissue.mask.any()

    def touches(self, window: Window) -> bool:
        """Whether any of a window is predicted. A blank slide is refused, or its counts of 0 would pass for results."""
        if self.wanted and not self.wanted(window):
            return False
        if self.regions is not None:
            return self._painter.touches(window)
        # When scoring, a slide with nothing found just misses whatever was drawn on it.
        if self.skips_glass and not self.wanted and self._is_blank:
            raise UserError(
                f"No tissue was found on {self.case.entry.image}. If it is blank, leave it out. If its tissue is "
                "too faint to be found, outline that and name the outline's label with within=."
            )
        return not self.skips_glass or self.case.has_tissue(window)


def patch_scores(predictor: Predictor, case: Case, centres: np.ndarray, uncertainty: bool) -> np.ndarray:
    """A classifier's scores (patch, channel) at level-0 centres (patch, 2). Edges are mirrored, as in training."""
    side = predictor.plan.patch
    grid = case.extent.window(predictor.plan.scale.downsample(case.slide))
    middles = ((centres - grid[:2]) / grid.downsample).clip(0, [grid.width, grid.height])
    corners = np.floor(middles + 0.5).astype(int) - side // 2
    squares = (corners + side // 2) // READ_SIDE
    order = np.lexsort(squares.T)
    groups = np.split(order, np.flatnonzero(np.diff(squares[order], axis=0).any(axis=1)) + 1)
    at_once = max(1, PIXELS_AT_ONCE // (side**2 * len(predictor.views)))

    def predict(group: np.ndarray) -> np.ndarray:
        wanted = Box.around((*corners[group].min(axis=0), *corners[group].max(axis=0) + side))
        there = wanted.within(Box(0, 0, grid.width, grid.height))
        before, above, after, below = np.abs(np.subtract(wanted.corners, there.corners)).tolist()
        pixels = cv2.copyMakeBorder(
            case.slide.read_window(grid.part(*there)), above, below, before, after, cv2.BORDER_REFLECT
        )
        patches = sliding_window_view(pixels, (side, side, 3))[:, :, 0]
        batches = np.split(corners[group] - wanted[:2], range(at_once, len(group), at_once))
        return np.concatenate([predictor.scores(patches[xy[:, 1], xy[:, 0]], uncertainty) for xy in batches])

    return np.concatenate(list(thread_map(predict, groups)))[np.argsort(order)]


def image_scores(predictor: Predictor, region: InferenceRegion, uncertainty: bool) -> np.ndarray:
    """A classifier's scores for a whole image: the mean over its patches with tissue, weighted by their areas."""
    case, plan = region.case, predictor.plan
    grid = case.extent.window(plan.scale.downsample(case.slide))
    blocks = [block for *_, block in grid.blocks(plan.patch) if region.touches(block)]
    if not blocks:
        raise UserError(f"No tissue was found on {case.entry.image}, so it has no class. Remove its row.")
    corners = np.array([block.corners for block in blocks])
    scores = patch_scores(predictor, case, (corners[:, :2] + corners[:, 2:]) / 2, uncertainty)
    return np.average(scores, axis=0, weights=[block.width * block.height for block in blocks])


class Block(NamedTuple):
    """Scores over part of a slide.

    `scores[inner]` (height, width, channel) has its corner at (column, row); the rest is its surroundings.
    """

    column: int
    row: int
    scores: np.ndarray
    inner: tuple[slice, slice]


def pixel_blocks(
    predictor: Predictor,
    region: InferenceRegion,
    grid: Window,
    side: int,
    uncertainty: bool,
    progress: Progress,
) -> Iterator[Block]:
    """A dense network's scores over `grid`, in blocks of `side` pixels.

    Each block is predicted with a margin of half a training patch, and only as far as its tissue reaches. Blocks and
    margins are multiples of the network's stride, so its pooling meets the same pixels wherever the seams fall.
    """
    step = PATCH_MULTIPLE
    margin = step * max(2, predictor.plan.patch // 2 // step)

    def predict(place: tuple[int, int, Window]) -> Block | None:
        column, row, block = place
        around, inner = grid.surroundings(Box(column, row, block.width, block.height), margin)
        mask = region.mask(around, step, step)
        needed = _needed(mask[inner], block, margin, region.wanted)
        if needed is None:
            return None
        seen = needed._replace(x=needed.x + inner[1].start, y=needed.y + inner[0].start)
        window, kept = around.surroundings(seen, margin)
        top, left = seen.y - kept[0].start, seen.x - kept[1].start
        part = np.s_[top : top + window.height, left : left + window.width]
        found = window_scores(predictor, region.case.slide.read_window(window), uncertainty)
        if mask.all() and found.shape[1:] == mask.shape:
            return Block(column, row, np.moveaxis(found, 0, 2), inner)
        scores = np.zeros((len(found), *mask.shape), np.float32)
        np.multiply(found, mask[part], out=scores[:, *part])
        return Block(column, row, np.moveaxis(scores, 0, 2), inner)

    places = [place for place in grid.blocks(side) if region.touches(place[2].padded(margin))]
    for block in thread_map(predict, places):
        progress(1 / len(places))
        if block:
            yield block


def tile_blocks(
    predictor: Predictor,
    region: InferenceRegion,
    tiles: Window,
    side: int,
    uncertainty: bool,
    progress: Progress,
) -> Iterator[Block]:
    """A patch classifier's scores over a slide, in blocks of `side` tiles. Each pixel of `tiles` is one patch."""
    case = region.case
    if region.regions is None and not region.wanted and not case.tissue.mask.any():
        raise UserError(f"No tissue was found on {case.entry.image}. If it is blank, leave it out.")
    places = [place for place in tiles.blocks(side) if region.touches(place[2])]
    for column, row, block in places:
        y, x = np.nonzero(region.mask(block, 1, 0))
        centres = (np.column_stack([x, y]) + 0.5) * block.downsample + block[:2]
        # A classifier has no class for glass, so tiles centred on it are left out, of plain images too.
        kept = case.tissue_within(np.tile(centres, 2)) if region.regions is None else np.ones(len(x), bool)
        if region.wanted:
            kept[kept] = [region.wanted(block.part(*xy, 1, 1)) for xy in zip(x[kept], y[kept], strict=True)]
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
    """A dense network's scores (channel, height, width) for one RGB image of any size."""
    height, width = pixels.shape[:2]
    below, after = (max(-side % PATCH_MULTIPLE, 2 * PATCH_MULTIPLE - side) for side in (height, width))
    padded = cv2.copyMakeBorder(pixels, 0, below, 0, after, cv2.BORDER_REFLECT)
    return predictor.scores(padded[None], uncertainty)[0, :, :height, :width]
