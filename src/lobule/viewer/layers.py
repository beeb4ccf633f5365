"""What is drawn over a slide: shapes, errors and heatmaps, each as RGBA pictures of any window."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.frame import Window
from lobule.palette import Colour, Verdict
from lobule.slides.formats import identify
from lobule.slides.pyramids import LEVEL_STEP
from lobule.slides.tiff import TiffPlane, pyramid, whole_tiff

# In screen pixels. A shape that would be smaller than the first counts towards the density of its square.
SMALLEST_DRAWN, SQUARE, LARGEST_DOT, MARGIN = 5, 4, 5, 8
# A square is fully coloured when its cells would cover it. The floor keeps a lone cell in sight.
FAINTEST = 0.2
FILL = 60
# OpenCV draws between pixels when coordinates are shifted by some bits.
FRACTION_BITS = 3
LEVELS = np.arange(256, dtype=np.uint8)
VIRIDIS = cv2.applyColorMap(LEVELS, cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]
# A heatmap's RGBA for each byte. Low probabilities fade, since their purple would pass for tissue.
SOLID, FADING = (
    np.column_stack([VIRIDIS, (LEVELS * gain).clip(max=255)]).astype(np.uint8) for gain in (255.0, 2.0)
)


class Layer(Protocol):
    """Something to draw over a slide."""

    def legend(self) -> dict[str, Any]:
        """What its colours mean: `classes`, or a `ramp` of colours and its `ends`; and any `note`."""

    def draw(self, window: Window, hidden: Collection[int]) -> np.ndarray:
        """An RGBA picture of the window, without the classes at the `hidden` places in the legend."""


@dataclass(frozen=True)
class ShapeClass:
    """One class of shapes, and how it is drawn. A `hollow` class has rings for dots, and no tint in its outlines."""

    name: str
    colour: Colour
    geometries: np.ndarray
    hollow: bool = False


class Shapes:
    """Outlines and points. Those too small to see are shown by their density.

    Args:
        cell: The width of a nucleus in level-0 pixels, which is taken as the size of a point.
    """

    def __init__(self, classes: Sequence[ShapeClass], cell: float) -> None:
        self.classes, self.cell = classes, cell
        self.geometries = np.concatenate([np.empty(0, object), *(each.geometries for each in classes)])
        self.codes = np.repeat(np.arange(len(classes)), [len(each.geometries) for each in classes])
        self.edges = np.ascontiguousarray(shapely.bounds(self.geometries).T)
        self.centres = (self.edges[:2] + self.edges[2:]) / 2
        sizes = (self.edges[2:] - self.edges[:2]).max(axis=0)
        self.is_point = sizes == 0
        # Nuclei of all sizes turn into outlines at the same zoom.
        self.sizes = np.where(sizes < 3 * cell, cell, sizes)

    def legend(self) -> dict[str, Any]:
        classes = [{"name": c.name, "colour": c.colour, "count": len(c.geometries)} for c in self.classes]
        return {"classes": classes}

    def draw(self, window: Window, hidden: Collection[int]) -> np.ndarray:
        x0, y0, x1, y1 = window.padded(MARGIN).corners
        left, top, right, bottom = self.edges
        near = np.flatnonzero((right >= x0) & (left < x1) & (bottom >= y0) & (top < y1))
        if hidden:
            near = near[~np.isin(self.codes[near], list(hidden))]
        is_small = self.sizes[near] < SMALLEST_DRAWN * window.downsample
        drawn = near[~is_small]
        # OpenCV's smooth lines leave colours multiplied by their alpha, so everything is drawn that way.
        picture = np.zeros((window.height, window.width, 4), np.uint8)
        self._outlines(picture, window, drawn[~self.is_point[drawn]])
        self._density(picture, window, near[is_small])
        self._dots(picture, window, drawn[self.is_point[drawn]])
        return cv2.cvtColor(picture, cv2.COLOR_mRGBA2RGBA)

    def _density(self, picture: np.ndarray, window: Window, rows: np.ndarray) -> None:
        """Each square gets the mean colour of its shapes, and is stronger the more it has."""
        if not len(rows):
            return
        side, down, across = SQUARE * window.downsample, window.height // SQUARE, window.width // SQUARE
        x, y = (np.floor((self.centres[axis][rows] - window[axis]) / side).astype(int) for axis in (0, 1))
        inside = (x >= 0) & (x < across) & (y >= 0) & (y < down)
        places = ((self.codes[rows] * down + y) * across + x)[inside]
        counts = np.bincount(places, minlength=len(self.classes) * down * across).reshape(-1, down, across)
        total, colours = counts.sum(axis=0)[..., None], [(*each.colour, 255) for each in self.classes]
        alpha = FAINTEST + (1 - FAINTEST) * (total * (self.cell / side) ** 2).clip(max=1)
        squares = np.tensordot(counts, np.array(colours, float), (0, 0)) * alpha / total.clip(min=1)
        squares = np.rint(squares).astype(np.uint8).repeat(SQUARE, 0).repeat(SQUARE, 1)
        cv2.copyTo(squares, np.ascontiguousarray(squares[..., 3]), picture)

    def _outlines(self, picture: np.ndarray, window: Window, rows: np.ndarray) -> None:
        rows = rows[np.argsort(-self.sizes[rows], kind="stable")]
        # A section's stroma may have a million vertices. The cut edges fall outside the picture.
        cut = shapely.clip_by_rect(self.geometries[rows], *window.padded(MARGIN).corners)
        parts, owners = shapely.get_parts(cut, return_index=True)
        rings, part_of_ring = shapely.get_rings(parts, return_index=True)
        vertices = _on_screen(shapely.get_coordinates(rings), window)
        ends = shapely.get_num_coordinates(rings).cumsum().tolist()
        outlines: dict[int, list[np.ndarray]] = {}
        for owner, start, end in zip(owners[part_of_ring].tolist(), [0, *ends], ends, strict=False):
            outlines.setdefault(owner, []).append(vertices[start:end])
        styles = [(self.classes[self.codes[rows[owner]]], lines) for owner, lines in outlines.items()]
        for style, lines in styles:
            if not style.hollow:
                tint = [level * FILL // 255 for level in (*style.colour, 255)]
                cv2.fillPoly(picture, lines, tint, cv2.LINE_8, FRACTION_BITS)
        for style, lines in styles:
            is_bold = style.hollow and self.cell > 2 * SMALLEST_DRAWN * window.downsample
            cv2.polylines(
                picture, lines, False, (*style.colour, 255), 1 + is_bold, cv2.LINE_AA, FRACTION_BITS
            )

    def _dots(self, picture: np.ndarray, window: Window, rows: np.ndarray) -> None:
        radius = min(self.cell / window.downsample / 5, LARGEST_DOT)
        places = _on_screen(self.centres[:, rows].T, window).tolist()
        for place, code in zip(places, self.codes[rows].tolist(), strict=True):
            style = self.classes[code]
            # A ring goes round a dot, so that a true cell and its prediction can both be seen.
            size, line = (radius + 2, 1 + (radius > 3)) if style.hollow else (radius, cv2.FILLED)
            size = round(size * 2**FRACTION_BITS)
            cv2.circle(picture, place, size, (*style.colour, 255), line, cv2.LINE_AA, FRACTION_BITS)


def _on_screen(xy: np.ndarray, window: Window) -> np.ndarray:
    return np.rint(((xy - window[:2]) / window.downsample - 0.5) * 2**FRACTION_BITS).astype(np.int32)


@dataclass(frozen=True)
class PixelErrors:
    """Which pixels were found, false or missed. Nothing is drawn for windows coarser than `coarsest`."""

    judge: Callable[[Window], Mapping[Verdict, np.ndarray]]
    coarsest: float

    def legend(self) -> dict[str, Any]:
        note = "There are too many outlines to compare from afar. Zoom in." if self.coarsest < np.inf else ""
        return {"classes": [verdict._asdict() for verdict in self.judge(Window(0, 0, 1, 1))], "note": note}

    def draw(self, window: Window, hidden: Collection[int]) -> np.ndarray:
        picture = np.zeros((window.height, window.width, 4), np.uint8)
        if window.downsample <= self.coarsest:
            for place, (verdict, mask) in enumerate(self.judge(window).items()):
                if place not in hidden:
                    picture[mask] = (*verdict.colour, 150)
        return picture


def _ramp(colours: np.ndarray, low: str, high: str) -> dict[str, Any]:
    return {"ramp": colours[1::23].tolist(), "ends": [low, high]}


class StoredMap:
    """One channel of a probability or uncertainty map, read from the level of its pyramid that suits the zoom.

    Args:
        grid: Where the map's largest level lies on the slide.
        top: What the highest byte stands for.
    """

    def __init__(self, path: Path, channel: int, grid: Window, top: float) -> None:
        self.grid, self.top = grid, top
        with whole_tiff(path) as tiff:
            levels = [level.pages for level in pyramid(tiff, path)]
            # Maps of version 1 have all their channels in one page.
            page, self.sample = (channel, 0) if len(levels[0]) > 1 else (0, channel)
            planes = [TiffPlane(identify(path), pages[page]) for pages in levels]
        self.levels = {
            grid.downsample * LEVEL_STEP ** round(math.log(planes[0].width / plane.width, LEVEL_STEP)): plane
            for plane in planes
        }

    def legend(self) -> dict[str, Any]:
        return _ramp(FADING, "0", f"{self.top:g}")

    def draw(self, window: Window, hidden: Collection[int]) -> np.ndarray:
        step = max((step for step in self.levels if step <= window.downsample), default=min(self.levels))
        level = self.levels[step]
        columns, rows = (
            (window[axis] - self.grid[axis] + (np.arange(count) + 0.5) * window.downsample) // step
            for axis, count in enumerate((window.width, window.height))
        )
        # All that lies outside the map is read from one blank pixel beside it.
        columns, rows = columns.clip(-1, level.width).astype(int), rows.clip(-1, level.height).astype(int)
        stored = np.zeros((rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1), np.uint8)
        for place, piece in level.pieces(columns[0], rows[0], stored.shape[1], stored.shape[0]):
            if piece is not None:
                stored[place] = piece[..., self.sample]
        return FADING[stored[rows - rows[0]][:, columns - columns[0]]]


class Attention:
    """A bag's patches, coloured from `span` times less attention than the average patch to as many times more."""

    def __init__(self, patches: pd.DataFrame, span: float) -> None:
        # The highest last, so that they show even where several patches share a pixel.
        patches, self.span = patches.sort_values("attention", kind="stable"), span
        corners = patches[["x", "y"]].to_numpy(float)
        self.boxes = np.hstack([corners, corners + patches[["size"]].to_numpy(float)])
        ratios = np.log(patches["attention"].clip(1 / span, span).to_numpy()) / np.log(span)
        self.levels = np.rint(128 + 127 * ratios).astype(int)

    def legend(self) -> dict[str, Any]:
        return _ramp(SOLID, f"1/{self.span:g} of the average", f"{self.span:g} times")

    def draw(self, window: Window, hidden: Collection[int]) -> np.ndarray:
        boxes = np.floor((self.boxes - [window.x, window.y] * 2) / window.downsample).astype(int)
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
        near = (boxes[:, 2:] > 0).all(axis=1) & (boxes[:, :2] < (window.width, window.height)).all(axis=1)
        levels = np.zeros((window.height, window.width), np.uint8)
        for left, top, right, bottom, level in zip(
            *boxes[near].clip(min=0).T.tolist(), self.levels[near].tolist(), strict=True
        ):
            levels[top:bottom, left:right] = level
        return SOLID[levels]
