"""Telling a thumbnail's bare glass and marker pen from what is stained."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np

# Operations on boolean masks that finding tissue and finding ink share. Lengths are in the mask's pixels.

STRIP = 128
LARGEST_RADIUS = 32


def in_strips(of_pixels: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """Apply a function of single pixels a few rows at a time, which keeps its working arrays small."""
    return np.concatenate([of_pixels(image[top : top + STRIP]) for top in range(0, len(image), STRIP)])


def morph(mask: np.ndarray, operation: int, diameter: float) -> np.ndarray:
    """One of OpenCV's morphological operations, with a disc."""
    side = min(int(diameter / 2), LARGEST_RADIUS) * 2 + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc).view(bool)


def grain(channel: np.ndarray, side: int) -> np.ndarray:
    """The range of values in the square round each pixel."""
    return cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8))


def parts_where(mask: np.ndarray, test: Callable[..., np.ndarray], *counted: np.ndarray) -> np.ndarray:
    """Keep the connected parts of a mask that pass `test`.

    For each mask in `counted`, `test` is given an array that says how many of its pixels each part has.
    """
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    parts, sizes = np.asarray(labels, np.int32), np.zeros((len(counted), count), int)
    for top in range(0, len(parts), STRIP):
        for size, pixels in zip(sizes, counted, strict=True):
            size += np.bincount(parts[top : top + STRIP][pixels[top : top + STRIP]], minlength=count)
    return in_strips(test(*sizes).take, parts) & mask


def filled(mask: np.ndarray, area: float, opening: float = 0) -> np.ndarray:
    """Fill the mask's holes that are smaller than `area`, even if up to `opening` pixels of them touch its edge."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    gaps = np.asarray(labels, np.int32)
    on_edge = np.bincount(np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]]), minlength=len(stats))
    return mask | in_strips(((stats[:, cv2.CC_STAT_AREA] < area) & (on_edge <= opening)).take, gaps)


# The colour of a slide's bare glass, against which all its other colours are judged.

# Colours are balanced so that glass has this level in every channel, whatever the lamp and the exposure were.
BALANCED = 245
DIMMEST_GLASS = 120
MOST_GRAIN = 3
SMALLEST_SHARE = 0.008  # of the image. A tight crop leaves little glass.
MOST_SAMPLES = 512**2
# In balanced levels. Eosin at its palest still tints, while shadows and dust only darken.
FAINTEST_TINT, FAINTEST_STAIN, FAINTEST_SHADE = 5, 8, 25


class Glass(NamedTuple):
    """The RGB colour of bare glass, and the standard deviation of its pixels in a thumbnail."""

    colour: tuple[int, int, int] = (255, 255, 255)
    noise: float = 0.0

    def balance(self, rgb: np.ndarray) -> np.ndarray:
        """The image as it would look on neutral, bright glass."""
        table = np.arange(256)[:, None, None] * (BALANCED / np.array(self.colour))
        return cv2.LUT(rgb, table.round().clip(max=255).astype(np.uint8))

    def tinted(self, rgb: np.ndarray, faintest: float = FAINTEST_TINT) -> np.ndarray:
        """Where the hue differs from the glass's by `faintest` levels or more, as any stain's does."""
        table = (1 - np.arange(256)[:, None, None] / np.array(self.colour)) * BALANCED
        least, most = extremes(cv2.LUT(rgb, table.round().astype(np.int16)))
        darkest, brightest = extremes(rgb)
        # Unscanned white differs in hue from warm glass too, but it is less colourful and not more.
        colourful = brightest - darkest >= np.ptp(self.colour) + 2 * FAINTEST_STAIN
        absorbs = most >= max(FAINTEST_STAIN, 3 * self.noise)
        return (most - least >= max(faintest, 5 * self.noise)) & (absorbs | colourful)

    def shaded(self, rgb: np.ndarray, faintest: float = FAINTEST_SHADE) -> np.ndarray:
        """Where every channel is darker than the glass by `faintest` levels or more."""
        limit = np.array(self.colour) * (1 - max(faintest, 3 * self.noise) / BALANCED)
        return cv2.inRange(rgb, (0, 0, 0), tuple(limit.round().tolist())) > 0


def extremes(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's lowest and highest channel. This is many times faster than `rgb.min(axis=2)`."""
    red, green, blue = cv2.split(rgb)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def estimate_glass(rgb: np.ndarray) -> Glass:
    """Find the glass in a thumbnail: the brightest flat area that has a lamp's colour. White if there is none."""
    step = math.ceil(math.sqrt(rgb.shape[0] * rgb.shape[1] / MOST_SAMPLES))
    rgb = np.ascontiguousarray(rgb[::step, ::step])
    smooth = cv2.blur(rgb, (3, 3))
    darkest, brightest = extremes(smooth)
    red, green, blue = cv2.split(smooth.astype(np.int16))
    # Lamps run from warm to cool, with green between red and blue. Haematoxylin and eosin absorb green most.
    warmth, magenta = red - blue, (red + blue) // 2 - green
    tint, unscanned = brightest - darkest, darkest == 255
    flat = (grain(darkest, 5) <= MOST_GRAIN) & (darkest >= DIMMEST_GLASS) & ~unscanned
    lamp = flat & (magenta >= -12) & (magenta <= 3) & (warmth >= -25) & (warmth <= 50)
    grey, warm = flat & (tint <= 6), lamp & (warmth > 6)
    # Pink or blue glass might be pale tissue, so it is a later resort, and the pinker it is the more it takes.
    for candidates, share in (
        (grey | warm, 0.04),
        ((grey & lamp) | warm, SMALLEST_SHARE),
        (unscanned, 0.02),
        (lamp, SMALLEST_SHARE),
        (flat & (tint <= 16) & (magenta <= 5), 0.04),
        (flat & (tint <= 25) & (magenta <= 18), 0.15),
    ):
        if np.count_nonzero(candidates) >= share * darkest.size:
            # Shadows, bubbles and unstained tissue can be flat and grey too, but they are darker than glass.
            candidates &= darkest >= np.percentile(darkest[candidates], 97) - FAINTEST_STAIN
            return _measured(rgb[candidates], smooth[candidates])
    return Glass()


def _measured(pixels: np.ndarray, smoothed: np.ndarray) -> Glass:
    red, green, blue = np.median(pixels, axis=0).round().astype(int).tolist()
    return Glass((red, green, blue), float(np.std(pixels.astype(np.int16) - smoothed)))


# Finding marker pen in a thumbnail.
#
# Colour alone can't tell ink from tissue: trichrome stains collagen blue or green, and blood is red. So a patch of an
# ink's colour is removed only if it also has the shape of a pen's mark and lacks the texture of tissue.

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
MOST_INK_SAMPLES = 5000


class _Patch(NamedTuple):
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


def _patches(colours: np.ndarray, colour: int, rgb: np.ndarray, microns: float) -> Iterator[_Patch]:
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
        around = _neighbourhoods(rgb[place], core[:: 1 + len(core) // MOST_INK_SAMPLES])
        # Texture shows through coloured ink in its own colour, and through dark ink least in the lightest channel.
        channel = around.max(axis=2) if colour == DARK else around.min(axis=2)
        usual = float(np.median(np.ptp(channel, axis=1)))
        highest = float(np.percentile(np.ptp(around, axis=1).max(axis=1), 99.5))
        yield _Patch(place, pixels, area, nib, is_stroke, usual, highest)


def _neighbourhoods(rgb: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The 3 x 3 pixels round each flat position, as (position, 9, channel)."""
    height, width = rgb.shape[:2]
    rows, columns = np.divmod(positions[:, None], width)
    down, across = np.mgrid[-1:2, -1:2].reshape(2, 9)
    return rgb[(rows + down).clip(0, height - 1), (columns + across).clip(0, width - 1)]
