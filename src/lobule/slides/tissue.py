"""Finding tissue by colour and shape. When in doubt it is kept, since glass costs only time."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from lobule.frame import Box, Window
from lobule.slides.slide import Slide

CELL_MICRONS = 8
LONGEST_SIDE, SHORTEST_SIDE = 3072, 32
STRIP = 128
TYPICAL_MPP = 0.5  # Only sizes the smoothing when a file has none. Nothing is measured with it.

# In grey levels, against the glass. Eosin at its palest still tints, while shadows and dust only darken.
FAINTEST_TINT, FAINTEST_STAIN, FAINTEST_SHADE = 5, 8, 25
FAT_CELL_MICRONS, MEMBRANE_GAP_MICRONS = 150, 40
PEN_MICRONS, PEN_FRINGE_MICRONS = 60, 60
LARGEST_HOLE_MICRONS, SMALLEST_FRAGMENT_MICRONS = 700, 50  # sides of squares of that area


class Tissue(NamedTuple):
    mask: np.ndarray
    window: Window


def find_tissue(slide: Slide, region: Box | None = None) -> Tissue:
    """A small mask of the tissue in a region, by default the scanned bounds."""
    region = region or slide.bounds
    mpp = slide.mpp or TYPICAL_MPP
    side = round(max(region.width, region.height) * mpp / CELL_MICRONS)
    rgb, window = slide.thumbnail(min(max(side, SHORTEST_SIDE), LONGEST_SIDE), region)
    if not rgb.size:
        return Tissue(np.zeros(rgb.shape[:2], bool), window)
    microns = mpp * window.downsample

    in_colour, glass = bool(np.any(rgb[..., 0] != rgb[..., 1])), _glass(rgb)
    ink = _in_strips(lambda strip: _ink_coloured(strip, in_colour), rgb)
    ink = _morph(ink, cv2.MORPH_OPEN, PEN_MICRONS / microns)  # Nuclei are narrower than nibs.
    ink = _morph(ink, cv2.MORPH_DILATE, 2 * PEN_FRINGE_MICRONS / microns)
    stained = _in_strips(lambda strip: _stained(strip, glass), rgb) & ~ink
    del rgb
    clumps = _morph(stained, cv2.MORPH_DILATE, MEMBRANE_GAP_MICRONS / microns)
    stained &= ~_small_parts(
        clumps, min((SMALLEST_FRAGMENT_MICRONS / microns) ** 2, stained.size / 50), stained
    )
    # Fat is as clear as glass, but for a mesh of membranes around it.
    mask = _morph(stained, cv2.MORPH_CLOSE, FAT_CELL_MICRONS / microns)
    mask |= _holes(mask, (LARGEST_HOLE_MICRONS / microns) ** 2)
    return Tissue(mask & ~ink, window)


def _in_strips(of_pixels: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """Or the working arrays of a large slide would outweigh all else in prediction."""
    return np.concatenate([of_pixels(image[top : top + STRIP]) for top in range(0, len(image), STRIP)])


def _stained(rgb: np.ndarray, glass: np.ndarray) -> np.ndarray:
    absorbed = glass - rgb.astype(np.int16)
    most, least = absorbed.max(axis=2), absorbed.min(axis=2)
    return ((most - least >= FAINTEST_TINT) & (most >= FAINTEST_STAIN)) | (least >= FAINTEST_SHADE)


def _glass(rgb: np.ndarray) -> np.ndarray:
    """The colour of bare glass: bright, flat and nearly grey. White if none is in view."""
    darkest, tint = rgb.min(axis=2), np.ptp(rgb, axis=2)
    grain = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    bright, unscanned = darkest >= 190, darkest == 255
    grey = bright & (tint <= 6) & ((grain <= 3) | ((tint <= 3) & (grain <= 8))) & ~unscanned
    tinted = bright & (tint <= 16) & (grain <= 2)  # Only its grain tells pale stroma from tinted glass.
    for candidates in (grey, unscanned, tinted):
        if candidates.mean() >= 0.02:
            return np.array([np.median(rgb[..., channel][candidates]) for channel in range(3)], np.int16)
    return np.full(3, 255, np.int16)


def _ink_coloured(rgb: np.ndarray, in_colour: bool) -> np.ndarray:
    """Colours that haematoxylin, eosin and DAB don't give."""
    red, green, blue = np.moveaxis(rgb.astype(np.int16), 2, 0)
    green_ink = (green > red + 15) & (green > blue - 15)
    blue_ink = (blue > red + 70) & (green > red + 10)
    red_ink = (red > green + 110) & (blue < green + 25)
    black_ink = (rgb.max(axis=2) < 90) & (np.ptp(rgb, axis=2) < 20)
    # In a grey image, dark is just dense.
    return green_ink | blue_ink | red_ink | (black_ink & in_colour)


def _morph(mask: np.ndarray, operation: int, diameter: float) -> np.ndarray:
    side = min(int(diameter / 2), SHORTEST_SIDE) * 2 + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return cv2.morphologyEx(mask.astype(np.uint8), operation, disc) > 0


def _small_parts(mask: np.ndarray, area: float, counted: np.ndarray | None = None) -> np.ndarray:
    """The connected parts with fewer than `area` pixels, or fewer than that many `counted` ones."""
    count, labels = cv2.connectedComponents(mask.astype(np.uint8))
    parts = np.asarray(labels, np.int32)
    counted, sizes = mask if counted is None else counted, np.zeros(count, int)
    for top in range(0, len(parts), STRIP):
        sizes += np.bincount(parts[top : top + STRIP][counted[top : top + STRIP]], minlength=count)
    return _in_strips((sizes < area).take, parts) & mask


def _holes(mask: np.ndarray, area: float) -> np.ndarray:
    """Small enclosed gaps; in an image that is nearly all tissue, also those that its edge cuts open."""
    if mask.mean() >= 0.9:
        return _small_parts(~mask, area)
    gaps = np.pad(~mask, 1, constant_values=True).astype(np.uint8)
    cv2.floodFill(gaps, None, (0, 0), (0,))
    return _small_parts(gaps[1:-1, 1:-1] > 0, area)
