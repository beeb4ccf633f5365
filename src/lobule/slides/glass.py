"""The colour of a slide's bare glass, against which all its other colours are judged."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from lobule.slides.morphology import grain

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
