"""Which parts of a slide are predicted, and a network's scores over them, a window or a patch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lobule.annotations.geometry import PolygonPainter, polygon_parts
from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.inference.predictor import Predictor
from lobule.jobs.pool import Mapper
from lobule.settings import PATCH_MULTIPLE
from lobule.slides import Slide
from lobule.tasks.arrays import Array, beside, library, to_numpy
from lobule.tasks.decoding import Block

# Patches whose centres share a square of this side are cut from one read.
READ_SIDE = 1024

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

    def mask_maker(self, window: Window, step: int, reach: int) -> Callable[[], np.ndarray]:
        """A call that says, for each of the window's pixels, whether it is predicted. It is small to pickle.

        The tissue finder is rough, so squares of `step` pixels are kept if it finds tissue within `reach`.
        """
        if self.regions is not None:
            return partial(_painted, self._painter.near(window), window)
        if not (self.skips_glass and self.case.slide.whole_slide):
            return partial(np.ones, (window.height, window.width), bool)
        y, x = np.mgrid[: window.height : step, : window.width : step]
        corners = np.stack([x - reach, y - reach, x + step + reach, y + step + reach], axis=-1)
        found = self.case.tissue_within(corners.reshape(-1, 4) * window.downsample + [window.x, window.y] * 2)
        return partial(_enlarged, found.reshape(x.shape), step, window)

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


def _painted(outlines: np.ndarray, window: Window) -> np.ndarray:
    return PolygonPainter(outlines).paint(window) > 0


def _enlarged(squares: np.ndarray, step: int, window: Window) -> np.ndarray:
    return squares.repeat(step, 1).repeat(step, 0)[: window.height, : window.width]


# Patches, for classifiers.


def patch_scores(
    predictor: Predictor, case: Case, centres: np.ndarray, uncertainty: bool, mapper: Mapper = map
) -> np.ndarray:
    """A classifier's scores (patch, channel) at level-0 centres (patch, 2). Edges are mirrored, as in training."""
    grid, corners = _patch_corners(predictor, case, centres)
    squares = (corners + predictor.plan.patch // 2) // READ_SIDE
    order = np.lexsort(squares.T)
    groups = np.split(corners[order], np.flatnonzero(np.diff(squares[order], axis=0).any(axis=1)) + 1)
    scores = mapper(partial(_group_scores, predictor, case.slide, grid, uncertainty), groups)
    return np.concatenate(list(scores))[np.argsort(order)]


def image_scores(
    predictor: Predictor, regions: Sequence[InferenceRegion], uncertainty: bool, mapper: Mapper = map
) -> list[np.ndarray]:
    """A classifier's scores for whole images: the mean over each one's patches with tissue, weighted by their areas.

    The patches of all the small images go to the network together.
    """
    side, weights, scores, patches = predictor.plan.patch, [], {}, {}
    for number, region in enumerate(regions):
        case = region.case
        grid = case.extent.window(predictor.plan.scale.downsample(case.slide))
        blocks = [block for *_, block in grid.blocks(side) if region.touches(block)]
        if not blocks:
            raise UserError(f"No tissue was found on {case.entry.image}, so it has no class. Remove its row.")
        weights.append(np.array([block.width * block.height for block in blocks], float))
        corners = np.array([block.corners for block in blocks])
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        if max(grid.width, grid.height) < READ_SIDE:
            view, places = _patches(case.slide, *_patch_corners(predictor, case, centres), side)
            patches[number] = view[places[:, 1], places[:, 0]]
        else:
            scores[number] = patch_scores(predictor, case, centres, uncertainty, mapper)
    if patches:
        together = predictor.reduced(list(patches.values()), uncertainty, to_numpy)
        ends = np.cumsum([len(each) for each in patches.values()])
        scores |= zip(patches, np.split(together, ends[:-1]), strict=True)
    return [(scores[n] * each[:, None]).sum(axis=0) / each.sum() for n, each in enumerate(weights)]


def tile_scores(
    predictor: Predictor, region: InferenceRegion, tiles: Window, uncertainty: bool, mapper: Mapper
) -> np.ndarray | None:
    """A patch classifier's scores (channel, height, width), where each pixel of `tiles` is one patch."""
    case = region.case
    y, x = np.nonzero(region.mask_maker(tiles, 1, 0)())
    centres = (np.column_stack([x, y]) + 0.5) * tiles.downsample + tiles[:2]
    # A classifier has no class for glass, so tiles centred on it are left out, of plain images too.
    kept = case.tissue_within(np.tile(centres, 2)) if region.regions is None else np.ones(len(x), bool)
    if region.wanted:
        kept[kept] = [region.wanted(tiles.part(*xy, 1, 1)) for xy in zip(x[kept], y[kept], strict=True)]
    if not kept.any():
        return None
    found = patch_scores(predictor, case, centres[kept], uncertainty, mapper)
    scores = np.zeros((found.shape[1], tiles.height, tiles.width), np.float32)
    scores[:, y[kept], x[kept]] = found.T
    return scores


def _patch_corners(predictor: Predictor, case: Case, centres: np.ndarray) -> tuple[Window, np.ndarray]:
    """The image's grid at the model's scale, and each patch's corner in it."""
    grid = case.extent.window(predictor.plan.scale.downsample(case.slide))
    middles = ((centres - grid[:2]) / grid.downsample).clip(0, [grid.width, grid.height])
    return grid, np.floor(middles + 0.5).astype(int) - predictor.plan.patch // 2


def _patches(slide: Slide, grid: Window, corners: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """From one read, a view (row, column) of every patch round these corners, and the corners' places in it."""
    (left, top), (right, bottom) = corners.min(axis=0).tolist(), (corners.max(axis=0) + side).tolist()
    there = Box(left, top, right - left, bottom - top).within(Box(0, 0, grid.width, grid.height))
    borders = there.y - top, bottom - there.corners[3], there.x - left, right - there.corners[2]
    pixels = cv2.copyMakeBorder(slide.read_window(grid.part(*there)), *borders, cv2.BORDER_REFLECT)
    return sliding_window_view(pixels, (side, side, 3))[:, :, 0], corners - (left, top)


def _group_scores(
    predictor: Predictor, slide: Slide, grid: Window, uncertainty: bool, corners: np.ndarray
) -> np.ndarray:
    view, places = _patches(slide, grid, corners, predictor.plan.patch)
    batches = np.split(places, range(predictor.patches_at_once, len(places), predictor.patches_at_once))
    return np.concatenate([predictor.scores(view[xy[:, 1], xy[:, 0]], uncertainty) for xy in batches])


# Windows, for dense networks.


class WindowJob(NamedTuple):
    """All that a worker needs to know of one block of a slide.

    Attributes:
        around: The block with its surroundings.
        mask: Makes the mask of the pixels to predict in `around`.
        wanted: Whether each strip of the block is wanted: of its columns, and of its rows.
    """

    block: Block
    around: Window
    mask: Callable[[], np.ndarray]
    wanted: tuple[list[bool], list[bool]] | None


def margin_of(predictor: Predictor) -> int:
    """Half a training patch, by which each block is widened.

    Blocks and margins are multiples of the network's stride, so its pooling meets the same pixels wherever the
    seams fall.
    """
    return PATCH_MULTIPLE * max(2, predictor.plan.patch // 2 // PATCH_MULTIPLE)


def window_jobs(
    predictor: Predictor, region: InferenceRegion, grid: Window, places: Sequence[tuple[int, int, Window]]
) -> Iterator[WindowJob]:
    """A job for each of these blocks of `grid`."""
    margin, step = margin_of(predictor), predictor.sizes.step
    for column, row, block in places:
        around, inner = grid.surroundings(Box(column, row, block.width, block.height), margin)
        wanted = None
        if region.wanted:
            columns = (block.part(x, 0, step, block.height) for x in range(0, block.width, step))
            rows = (block.part(0, y, block.width, step) for y in range(0, block.height, step))
            across, down = ([region.wanted(s.padded(margin)) for s in strips] for strips in (columns, rows))
            wanted = across, down
        mask = region.mask_maker(around, PATCH_MULTIPLE, PATCH_MULTIPLE)
        yield WindowJob(Block(column, row, inner), around, mask, wanted)


def reduced_window(
    predictor: Predictor, slide: Slide, job: WindowJob, uncertainty: bool, reduce: Callable[[Array], Any]
) -> Any:
    """What `reduce` makes of a dense network's scores (channel, height, width) over `job.around`.

    The network sees only as far as the tissue reaches, and the scores are 0 elsewhere. None if it need see nothing.
    """
    mask, inner = job.mask(), job.block.inner
    needed = _needed(mask[inner], predictor.sizes.step, job.wanted)
    if needed is None:
        return None
    seen = needed._replace(x=needed.x + inner[1].start, y=needed.y + inner[0].start)
    window, kept = job.around.surroundings(seen, margin_of(predictor))
    part = Box(seen.x - kept[1].start, seen.y - kept[0].start, window.width, window.height)
    is_plain = mask.shape == (window.height, window.width) and mask.all()
    place = partial(_placed, reduce, part, None if is_plain else mask)
    return predictor.reduced([_padded(slide.read_window(window))], uncertainty, place)


def window_scores(predictor: Predictor, pixels: np.ndarray, uncertainty: bool) -> np.ndarray:
    """A dense network's scores (channel, height, width) for one RGB image of any size."""
    return predictor.scores(_padded(pixels), uncertainty)[0, :, : pixels.shape[0], : pixels.shape[1]]


def _needed(mask: np.ndarray, step: int, wanted: tuple[list[bool], list[bool]] | None) -> Box | None:
    """The box round the strips of a block that hold anything to predict."""
    columns, rows = (np.unique(np.flatnonzero(mask.any(axis=axis)) // step) for axis in (0, 1))
    if wanted:
        columns, rows = columns[np.take(wanted[0], columns)], rows[np.take(wanted[1], rows)]
    if not (len(columns) and len(rows)):
        return None
    corners = columns[0] * step, rows[0] * step, (columns[-1] + 1) * step, (rows[-1] + 1) * step
    return Box.around(corners).within(Box(0, 0, mask.shape[1], mask.shape[0]))


def _padded(pixels: np.ndarray) -> np.ndarray:
    """A batch of one image, mirrored out to sides that the network takes."""
    below, after = (max(-side % PATCH_MULTIPLE, 2 * PATCH_MULTIPLE - side) for side in pixels.shape[:2])
    if below or after:
        pixels = cv2.copyMakeBorder(pixels, 0, below, 0, after, cv2.BORDER_REFLECT)
    return pixels[None]


def _placed(reduce: Callable[[Array], Any], part: Box, mask: np.ndarray | None, batch: Array) -> Any:
    found = batch[0, :, : part.height, : part.width]
    if mask is None:
        return reduce(found)
    scores = library(found).zeros((len(found), *mask.shape), dtype=found.dtype, device=found.device)
    rows, columns = slice(part.y, part.y + part.height), slice(part.x, part.x + part.width)
    scores[:, rows, columns] = found * beside(found, mask[rows, columns])
    return reduce(scores)
