"""Operations on boolean masks that finding tissue and finding ink share. Lengths are in the mask's pixels."""

from collections.abc import Callable

import cv2
import numpy as np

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
    """The connected parts of a mask that pass a test. It is given their numbers of pixels in each of `counted`."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    parts, sizes = np.asarray(labels, np.int32), np.zeros((len(counted), count), int)
    for top in range(0, len(parts), STRIP):
        for size, pixels in zip(sizes, counted, strict=True):
            size += np.bincount(parts[top : top + STRIP][pixels[top : top + STRIP]], minlength=count)
    return in_strips(test(*sizes).take, parts) & mask


def filled(mask: np.ndarray, area: float, opening: float = 0) -> np.ndarray:
    """The mask with its holes of under `area` filled. The image's edge may cut a hole open for `opening` pixels."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    gaps = np.asarray(labels, np.int32)
    on_edge = np.bincount(np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]]), minlength=len(stats))
    return mask | in_strips(((stats[:, cv2.CC_STAT_AREA] < area) & (on_edge <= opening)).take, gaps)
