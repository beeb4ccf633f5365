"""Finding tissue, whatever its stain. When in doubt it is kept, since predicting on glass costs only time."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from lobule.frame import Box, Window
from lobule.slides.glass import (
    FAINTEST_STAIN,
    Glass,
    estimate_glass,
    extremes,
    filled,
    find_ink,
    in_strips,
    morph,
    parts_where,
)
from lobule.slides.slide import Slide

CELL_MICRONS = 8
LONGEST_SIDE, SHORTEST_SIDE = 3072, 32
SIDE_FOR_GLASS = 160
TYPICAL_MPP = 0.5  # Only sizes filters for an image that states no pixel size. Nothing is measured with it.

FAT_CELL_MICRONS, MEMBRANE_GAP_MICRONS, WIDEST_LINE_MICRONS = 150, 40, 60
LARGEST_HOLE_MICRONS, SMALLEST_FRAGMENT_MICRONS = 700, 50  # sides of squares of that area
# In levels, against the glass. Haze and shadows stay below the first two; some converters pad slides with black.
STRONG_TINT, DEEP_SHADE, UNSCANNED_BLACK = 25, 90, 240


class Tissue(NamedTuple):
    """A boolean `mask` of the tissue, the `window` of the slide that it covers, and the `glass` found there."""

    mask: np.ndarray
    window: Window
    glass: Glass = Glass()


def find_tissue(slide: Slide, region: Box | None = None) -> Tissue:
    """Find the tissue in a region, by default the scanned bounds, without glass, dust or pen marks.

    The mask's pixels are about `CELL_MICRONS` wide, or wider on a large slide. A blank slide's mask is empty.
    """
    region = region or slide.bounds
    mpp = slide.mpp or TYPICAL_MPP
    side = round(max(region.width, region.height) * mpp / CELL_MICRONS)
    side = min(max(side, SHORTEST_SIDE), LONGEST_SIDE)
    window = region.window(max(1.0, max(region.width, region.height) / side))
    if not (window.width and window.height):
        return Tissue(np.zeros((window.height, window.width), bool), window)
    microns = mpp * window.downsample
    rgb, glass = _thumbnail_and_glass(slide, window)

    coloured = in_strips(lambda strip: glass.tinted(strip, STRONG_TINT), rgb)
    stained = _stained(rgb, coloured, glass)
    # In a grey image, dark is just dense.
    in_colour = bool(np.any(rgb[..., 0] != rgb[..., 1]))
    rgb = glass.balance(rgb)
    ink = find_ink(rgb, stained, microns) if in_colour else np.zeros_like(stained)
    del rgb
    return Tissue(_sections(stained & ~ink, coloured, microns) & ~ink, window, glass)


def _thumbnail_and_glass(slide: Slide, window: Window) -> tuple[np.ndarray, Glass]:
    """A small image may be all pale stroma, which only its texture tells from glass, so it gets a closer look."""
    zoom = min(math.ceil(SIDE_FOR_GLASS / max(window.width, window.height)), int(window.downsample))
    rgb = slide.read_window(
        Window(window.x, window.y, window.width * zoom, window.height * zoom, window.downsample / zoom)
    )
    glass = estimate_glass(rgb)
    if zoom > 1:
        rgb = cv2.resize(rgb, (window.width, window.height), interpolation=cv2.INTER_AREA)
    return rgb, glass._replace(noise=glass.noise / zoom)


def _stained(rgb: np.ndarray, coloured: np.ndarray, glass: Glass) -> np.ndarray:
    """The pixels that differ from the glass as tissue does, rather than as uneven lighting does."""
    darkest = np.minimum(in_strips(lambda strip: extremes(strip)[0], rgb), min(glass.colour))
    # The membranes of fat can be too faint to have a hue, but they are darker than what lies beside them.
    faintest = max(FAINTEST_STAIN, 5 * glass.noise)
    membranes = cv2.morphologyEx(darkest, cv2.MORPH_BLACKHAT, np.ones((5, 5), np.uint8)) >= faintest
    membranes &= glass.shaded(rgb, FAINTEST_STAIN)
    stained = in_strips(glass.tinted, rgb) | membranes | glass.shaded(rgb)
    strong = coloured | glass.shaded(rgb, DEEP_SHADE)
    smooth = (cv2.absdiff(darkest, cv2.blur(darkest, (5, 5))) <= max(2, 3 * glass.noise)) & ~strong
    strong |= membranes
    del darkest, membranes
    stained &= strong | ~_haze(stained, smooth)
    return stained & ~glass.shaded(rgb, UNSCANNED_BLACK)


def _haze(stained: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """Shadows, and stain that has bled into the mounting medium, are featureless and fade into the glass.

    Tissue has texture or at least an edge.
    """
    smooth = morph(smooth, cv2.MORPH_ERODE, 3)
    faint = stained & smooth
    if not faint.any():
        return faint
    rim = faint & ~morph(faint, cv2.MORPH_ERODE, 3)
    fading = rim & morph(smooth & ~stained, cv2.MORPH_DILATE, 3)
    del smooth
    return morph(parts_where(faint, lambda rims, fades: fades > rims / 5, rim, fading), cv2.MORPH_DILATE, 5)


def _sections(stained: np.ndarray, coloured: np.ndarray, microns: float) -> np.ndarray:
    """Join stained pixels into pieces of tissue, without the dust and lines round them."""
    clumps = morph(stained, cv2.MORPH_DILATE, MEMBRANE_GAP_MICRONS / microns)
    speck = min((SMALLEST_FRAGMENT_MICRONS / microns) ** 2, stained.size / 50)
    stained = stained & parts_where(clumps, lambda area: area >= speck, stained)
    # Fat is as clear as glass, but for a mesh of membranes. The margin keeps glass at the image's edge open.
    fat_cell = min(FAT_CELL_MICRONS / microns, max(stained.shape))
    margin = int(fat_cell / 2) + 1
    mask = morph(np.pad(stained, margin), cv2.MORPH_CLOSE, fat_cell)[margin:-margin, margin:-margin]
    # The edges of bubbles and of the coverslip are thin and colourless.
    line = min(WIDEST_LINE_MICRONS / microns, max(mask.shape) / 8)
    wide = parts_where(morph(mask, cv2.MORPH_OPEN, line), lambda area: area >= speck, stained)
    mask = (mask & morph(wide, cv2.MORPH_DILATE, line)) | (stained & coloured)
    # A gap that runs far along the image's edge is glass; a short one is a lumen or fat cell that the edge cuts.
    return filled(mask, (LARGEST_HOLE_MICRONS / microns) ** 2, min(2 * fat_cell, min(mask.shape) / 2))
