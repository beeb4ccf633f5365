"""Crops from tile files, through a bounded cache of decoded chunks."""

from functools import lru_cache

import cv2
import numpy as np

from lobule.annotations import IGNORE
from lobule.tiles.store import CHUNK, PatientTiles

# Half a megabyte each.
CHUNKS_CACHED = 1024


@lru_cache(CHUNKS_CACHED)
def decoded(tiles: PatientTiles, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels and planes, each widened to four channels so that one pixel is one machine word."""
    pixels, planes = tiles.decode(index)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), np.pad(
        planes, ((0, 0), (0, 0), (0, 4 - planes.shape[2]))
    )


def crop(
    tiles: PatientTiles,
    slide: int,
    left: int,
    top: int,
    right: int,
    bottom: int,
    mirrored: tuple[int, int, int, int] = (0, 0, 0, 0),
) -> tuple[np.ndarray, np.ndarray]:
    """RGBA pixels and four planes, with `mirrored` more pixels above, below, before and after.

    What was not stored is white, and its class is `IGNORE`.
    """
    above, below, before, after = mirrored
    height, width = bottom - top, right - left
    padded = np.empty((2, above + height + below, before + width + after, 4), np.uint8)
    pixels, planes = padded[:, above : above + height, before : before + width]
    for row in range(top - top % CHUNK, bottom, CHUNK):
        for column in range(left - left % CHUNK, right, CHUNK):
            x, y = max(left, column), max(top, row)
            x_end, y_end = min(right, column + CHUNK), min(bottom, row + CHUNK)
            into = np.s_[y - top : y_end - top, x - left : x_end - left]
            index = tiles.index_at.get((slide, column, row))
            if index is None:
                pixels[into], planes[into] = 255, IGNORE
            else:
                taken = np.s_[y - row : y_end - row, x - column : x_end - column]
                pixels[into], planes[into] = (part[taken] for part in decoded(tiles, index))
    if any(mirrored):
        cv2.copyMakeBorder(pixels, *mirrored, cv2.BORDER_REFLECT, padded[0])
        cv2.copyMakeBorder(planes, *mirrored, cv2.BORDER_REFLECT, padded[1])
    return padded[0], padded[1]
