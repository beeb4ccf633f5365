"""Finding marker pen in a thumbnail.

Colour alone can't tell ink from tissue: trichrome stains collagen blue or green, and blood is red. So a patch of an
ink's colour is removed only if it also has the shape of a pen's mark and lacks the texture of tissue.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np

from lobule.slides.glass import extremes
from lobule.slides.morphology import filled, in_strips, morph

BLUE, GREEN, RED, DARK, BLACK = (1 << bit for bit in range(5))
PENS = (BLUE, GREEN, RED, DARK)
NARROWEST_MICRONS, WIDEST_MICRONS, SMALLEST_DOT_MICRONS, FRINGE_MICRONS = 60, 3000, 300, 60
# Gaps up to a square of this side belong to the patch round them, like the glands and nuclei in blue stroma.
GAP_MICRONS = 300
SHORTEST_STROKE, MOST_LOOPS = 4.5, 4  # its length in widths, and how many areas it may enclose
# Ink hides the texture under it, so neighbouring pixels differ by no more than this, as a rule and at most.
USUAL_GRAIN, HIGHEST_GRAIN = 20, 24
# A colour that covers this share of the tissue, apart from any strokes, is one of the slide's stains.
STAIN_SHARE = 0.1
MOST_SAMPLES = 5000


class Patch(NamedTuple):
    """A connected area of one colour: `pixels` is its mask within `place`, and sizes are in pixels."""

    place: tuple[slice, slice]
    pixels: np.ndarray
    area: int
    width: float
    is_stroke: bool
    usual_grain: float
    highest_grain: float


def find_ink(balanced: np.ndarray, stained: np.ndarray, microns: float) -> np.ndarray:
    """A mask of pen marks and their fringes.

    Args:
        balanced: A colour thumbnail, balanced against its glass.
        stained: Where it differs from the glass.
        microns: The side of its pixels.
    """
    colours = in_strips(_ink_colours, balanced)
    # No stain is an opaque, neutral black over an area that is wider than a nucleus.
    ink = morph(colours & BLACK > 0, cv2.MORPH_OPEN, NARROWEST_MICRONS / microns)
    patches = {colour: list(_patches(colours, colour, balanced, microns)) for colour in PENS}
    tissue = stained & ~ink
    for patch in chain(*patches.values()):
        if patch.is_stroke:
            tissue[patch.place] &= ~patch.pixels
    tissue_area, blots = np.count_nonzero(tissue), []
    for colour in PENS:
        is_stain = np.count_nonzero(tissue & (colours & colour > 0)) >= STAIN_SHARE * tissue_area
        for patch in patches[colour]:
            # This might be tissue, or all the tissue that there is, such as a needle core. Then any detail saves it.
            doubtful = is_stain or patch.area > 2 * tissue_area
            if patch.usual_grain > USUAL_GRAIN or (doubtful and patch.highest_grain > HIGHEST_GRAIN):
                continue
            if patch.is_stroke or (not doubtful and patch.width * microns >= SMALLEST_DOT_MICRONS):
                ink[patch.place] |= patch.pixels
            elif not doubtful:
                blots.append(patch)
    if not ink.any():
        return ink
    fringed = morph(ink, cv2.MORPH_DILATE, 2 * FRINGE_MICRONS / microns)
    # A stroke of another colour cuts a stroke into short pieces.
    for patch in blots:
        if (fringed[patch.place] & patch.pixels).any():
            ink[patch.place] |= patch.pixels
    return morph(ink, cv2.MORPH_DILATE, 2 * FRINGE_MICRONS / microns)


def _ink_colours(rgb: np.ndarray) -> np.ndarray:
    """For each pixel, a bit for each ink that could give its colour, on glass or over tissue."""
    red, green, blue = cv2.split(rgb.astype(np.int16))
    darkest, brightest = extremes(rgb)
    found = {
        BLUE: (blue > red + 60) & (green > red) & (blue > green + 15),
        GREEN: (green > red + 15) & (green >= blue - 15),
        RED: (red > green + 110) & (blue < green + 25),
        # Black ink lets some of the tissue's colour through. Dense haematoxylin is bluer, and DAB is redder.
        DARK: (brightest < 110) & (np.abs(blue - red) < 25) & (green <= red + 15),
        BLACK: (brightest < 90) & (brightest - darkest < 20),
    }
    return np.bitwise_or.reduce([mask * np.uint8(bit) for bit, mask in found.items()])


def _patches(colours: np.ndarray, colour: int, rgb: np.ndarray, microns: float) -> Iterator[Patch]:
    """The areas of one colour that are as wide as a pen's nib could be."""
    coloured = colours & colour > 0
    if not morph(coloured, cv2.MORPH_ERODE, NARROWEST_MICRONS / microns).any():
        return
    solid = morph(filled(coloured, (GAP_MICRONS / microns) ** 2), cv2.MORPH_OPEN, NARROWEST_MICRONS / microns)
    count, labels, stats, _ = cv2.connectedComponentsWithStats(solid.view(np.uint8))
    del coloured, solid
    for label in range(1, count):
        left, top, width, height, area = stats[label].tolist()
        place = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
        pixels = labels[place] == label
        depth = cv2.distanceTransform(pixels.view(np.uint8), cv2.DIST_L2, 3)
        radius = float(depth.max())
        if 2 * radius * microns > WIDEST_MICRONS:
            continue
        loops = len(cv2.findContours(pixels.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]) - 1
        # Not the very widest place, which is where a stroke crosses itself.
        nib = 2 * float(np.percentile(depth[pixels], 95))
        is_stroke = area >= SHORTEST_STROKE * nib**2 and loops <= MOST_LOOPS
        core = np.flatnonzero(depth >= min(radius, max(3, nib / 4)))
        around = _neighbourhoods(rgb[place], core[:: 1 + len(core) // MOST_SAMPLES])
        # Texture shows through coloured ink in its own colour, and through dark ink least in the lightest channel.
        channel = around.max(axis=2) if colour == DARK else around.min(axis=2)
        usual = float(np.median(np.ptp(channel, axis=1)))
        highest = float(np.percentile(np.ptp(around, axis=1).max(axis=1), 99.5))
        yield Patch(place, pixels, area, nib, is_stroke, usual, highest)


def _neighbourhoods(rgb: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The 3 x 3 pixels round each flat position, as (position, 9, channel)."""
    height, width = rgb.shape[:2]
    rows, columns = np.divmod(positions[:, None], width)
    down, across = np.mgrid[-1:2, -1:2].reshape(2, 9)
    return rgb[(rows + down).clip(0, height - 1), (columns + across).clip(0, width - 1)]
