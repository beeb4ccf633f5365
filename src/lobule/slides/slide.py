"""A slide or plain image, read at any scale."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from PIL.ImageCms import ImageCmsTransform

from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.slides.backends import source_of
from lobule.slides.formats import OPEN_FILES, ImageFile, check_read_size, identify
from lobule.slides.plane import srgb_transform, to_srgb
from lobule.slides.source import Level, PixelSource, objection

# A 0.504 µm level serves a request for 0.5, rather than decoding 4 to 16 times as much.
COARSER_BY_AT_MOST = 1.02
SOURCE_BLOCK = 2048
SUBPIXELS = 32
KERNEL_SUM = 64
# Moves ties, such as a centre exactly on the image's edge, beyond the reach of rounding errors.
NUDGE = 1.234e-6


class Slide:
    """A whole slide or plain image, from which any rectangle can be read at any scale. See `open_slide`.

    It holds no open file, so slides can be kept by the thousand, pickled and shared between threads.

    Attributes:
        width, height: The size in level-0 pixels.
        bounds: The part that was scanned.
        mpp: Microns per level-0 pixel, or None if neither the user nor the file gave a believable size.
        whole_slide: False for a plain image, such as a PNG.
        properties: OpenSlide's properties, for the formats that have them.
    """

    def __init__(self, file: ImageFile, mpp: float | None, icc: bool) -> None:
        self._file, self.path, self.icc = file, file.path, icc
        facts = source_of(file).facts
        self.width, self.height = facts.levels[0].width, facts.levels[0].height
        self.bounds: Box = facts.bounds
        self.scanner: str | None = facts.scanner
        self.whole_slide: bool = facts.whole_slide
        self.properties: Mapping[str, str] = facts.properties
        self._stated = facts.pixel_size
        self.mpp: float | None = None
        if mpp is not None:
            self.mpp = self._positive(mpp)
        elif self._stated and not objection(self._stated):
            self.mpp = sum(self._stated) / 2

    def __repr__(self) -> str:
        return f"Slide({self.path.name!r}, {self.width} x {self.height}, mpp={self.mpp})"

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """Every file that holds its pixels, in a fixed order."""
        return source_of(self._file).files()

    def require_mpp(self) -> float:
        """The pixel size in microns. If it is unknown, raises an error that says why and how to give it."""
        if self.mpp is None:
            raise UserError(
                f"{self.path} {objection(self._stated)}. "
                "Give its microns per pixel as `mpp`, for example in the manifest's mpp column."
            )
        return self.mpp

    def read(self, x: float, y: float, width: int, height: int, mpp: float | None = None) -> np.ndarray:
        """Read uint8 RGB from the level-0 corner (x, y). The size is in output pixels, each `mpp` microns wide."""
        downsample = 1.0 if mpp is None else self._positive(mpp) / self.require_mpp()
        return self.read_window(Window(x, y, width, height, downsample))

    def read_window(self, window: Window) -> np.ndarray:
        """Read a window as a new uint8 RGB array, which is white wherever nothing was scanned."""
        check_read_size(self.path, window.width, window.height)
        if not (window.downsample > 0 and all(map(math.isfinite, window))):
            raise UserError(
                f"Can't read {window} from {self.path}. Give a finite corner and a positive scale."
            )
        if not (window.width and window.height):
            return np.empty((window.height, window.width, 3), np.uint8)
        rgb = _read_window(source_of(self._file), window)
        transform = self._srgb_transform() if self.icc else None
        return to_srgb(rgb, transform) if transform else rgb

    def thumbnail(self, max_side: int, region: Box | None = None) -> tuple[np.ndarray, Window]:
        """The region, by default the scanned bounds, shrunk to fit `max_side`, and its window."""
        if max_side < 1:
            raise UserError(f"A thumbnail of {self.path} needs a max_side of 1 or more, not {max_side}.")
        region = region or self.bounds
        window = region.window(max(1.0, max(region.width, region.height) / max_side))
        return self.read_window(window), window

    def _srgb_transform(self) -> ImageCmsTransform | None:
        file = self._file
        return OPEN_FILES.get((file, "icc"), lambda: srgb_transform(source_of(file).profile(), file.path))

    def _positive(self, mpp: float) -> float:
        if not 0 < mpp < math.inf:
            raise UserError(
                f"mpp={mpp} for {self.path} is not a pixel size. Give microns per pixel, such as 0.5."
            )
        return float(mpp)


def open_slide(path: str | Path, mpp: float | None = None, *, icc: bool = False) -> Slide:
    """Open a whole slide or a plain image.

    Args:
        mpp: Microns per level-0 pixel, in place of what the file says.
        icc: Whether to convert colours to sRGB by the file's ICC profile.
    """
    return Slide(identify(path), mpp, icc)


# Resampling. Each output pixel depends only on where it lies on the slide, never on where the read began, and all
# arithmetic is exact. That is what keeps neighbouring reads free of seams.


def _read_window(source: PixelSource, window: Window) -> np.ndarray:
    levels = source.facts.levels
    number = _best_level(levels, window.downsample)
    left, right = _inside(window.x, window.width, window.downsample, levels[0].width)
    top, bottom = _inside(window.y, window.height, window.downsample, levels[0].height)
    inside = window.part(left, top, right - left, bottom - top)
    side = max(1, int(SOURCE_BLOCK / max(1, window.downsample / levels[number].downsample_x)))
    wholly_inside = (inside.width, inside.height) == (window.width, window.height)
    if wholly_inside and max(window.width, window.height) <= side:
        return _resample(source, number, window)
    rgb = np.full((window.height, window.width, 3), 255, np.uint8)
    for column, row, block in inside.blocks(side):
        rgb[top + row :, left + column :][: block.height, : block.width] = _resample(source, number, block)
    return rgb


def _best_level(levels: Sequence[Level], downsample: float) -> int:
    """The number of the smallest level that is still fine enough."""
    fine_enough = (
        n for n, level in enumerate(levels) if level.downsample_x <= downsample * COARSER_BY_AT_MOST
    )
    return max(fine_enough, default=0)


def _inside(origin: float, count: int, step: float, limit: int) -> tuple[int, int]:
    """The range of output pixels whose centres lie on the image."""
    first, end = (math.ceil((edge - origin) / step - 0.5 - NUDGE) for edge in (0, limit))
    return min(max(first, 0), count), min(max(end, 0), count)


def _resample(source: PixelSource, number: int, window: Window) -> np.ndarray:
    level = source.facts.levels[number]
    x, step_x = window.x / level.downsample_x, window.downsample / level.downsample_x
    y, step_y = window.y / level.downsample_y, window.downsample / level.downsample_y
    whole = round(step_x)
    on_pixel_edges = max(abs(x - round(x)), abs(y - round(y))) < NUDGE
    if on_pixel_edges and math.isclose(step_x, whole) and math.isclose(step_y, whole):
        return _averaged(source, number, Box(round(x), round(y), window.width, window.height), whole)

    # Average whole pixels until at most 3 remain per output pixel, blur over those, then interpolate.
    shrink = math.ceil(max(step_x, step_y) / 3)
    left, width, columns = _centres(x / shrink, step_x / shrink, window.width)
    top, height, rows = _centres(y / shrink, step_y / shrink, window.height)
    rgb = _averaged(source, number, Box(left * shrink, top * shrink, width, height), shrink)
    rgb = _blurred(rgb, step_x / shrink)
    across, down = np.meshgrid(columns, rows)
    # With a fourth channel `remap` is vectorised, and over twice as fast.
    rgba = cv2.remap(cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA), across, down, cv2.INTER_LINEAR)
    return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)


def _centres(origin: float, step: float, count: int) -> tuple[int, int, np.ndarray]:
    """The start and length of the source pixels needed, and each output centre's position among them."""
    centres = origin + (np.arange(count) + 0.5) * step - 0.5
    centres = np.floor((centres + NUDGE) * SUBPIXELS + 0.5) / SUBPIXELS
    start = math.floor(centres[0]) - 1
    return start, math.floor(centres[-1]) + 3 - start, (centres - start).astype(np.float32)


def _blurred(rgb: np.ndarray, width: float) -> np.ndarray:
    """A box filter of fractional width, up to 3."""
    wing = round(KERNEL_SUM * (width - 1) / (2 * width))
    if wing <= 0:
        return rgb
    kernel = np.array([wing, KERNEL_SUM - 2 * wing, wing], np.float32) / KERNEL_SUM
    return cv2.convertScaleAbs(cv2.sepFilter2D(rgb, cv2.CV_32F, kernel, kernel))


def _averaged(source: PixelSource, number: int, box: Box, factor: int) -> np.ndarray:
    """Means of `factor` squares. The box's corner is in level pixels and its size in squares."""
    if factor > SOURCE_BLOCK // 8:  # Squares this large are averaged in pieces.
        means = [
            [
                _mean(source, number, box.x + column * factor, box.y + row * factor, factor)
                for column in range(box.width)
            ]
            for row in range(box.height)
        ]
        return np.rint(means).astype(np.uint8)
    rgb = _extended(source, number, Box(box.x, box.y, box.width * factor, box.height * factor))
    return rgb if factor == 1 else cv2.resize(rgb, (box.width, box.height), interpolation=cv2.INTER_AREA)


def _mean(source: PixelSource, number: int, x: int, y: int, side: int) -> np.ndarray:
    box = _nearest_inside(Box(x, y, side, side), source.facts.levels[number])
    total = np.zeros(3)
    for column, row, block in box.window(1).blocks(SOURCE_BLOCK):
        piece = source.read(number, Box(box.x + column, box.y + row, block.width, block.height))
        total += cv2.sumElems(piece)[:3]
    return total / (box.width * box.height)


def _extended(source: PixelSource, number: int, box: Box) -> np.ndarray:
    """Read with the level's edge repeated outwards, so that no white bleeds into the image."""
    inside = _nearest_inside(box, source.facts.levels[number])
    rgb = source.read(number, inside)
    if inside == box:
        return rgb
    left = min(max(inside.x - box.x, 0), box.width - inside.width)
    top = min(max(inside.y - box.y, 0), box.height - inside.height)
    right, bottom = box.width - inside.width - left, box.height - inside.height - top
    return cv2.copyMakeBorder(rgb, top, bottom, left, right, cv2.BORDER_REPLICATE)


def _nearest_inside(box: Box, level: Level) -> Box:
    """The part of the box on the level; the nearest row or column if there is none."""
    left, top, right, bottom = box.corners
    left, top = min(max(left, 0), level.width - 1), min(max(top, 0), level.height - 1)
    return Box(left, top, max(min(right, level.width) - left, 1), max(min(bottom, level.height) - top, 1))
