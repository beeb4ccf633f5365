"""Colour masks whose edges JPEG or anti-aliasing has blended."""

import numpy as np
import pandas as pd

from lobule.annotations.colours import unpacked

REACH = 3  # pixels from a blend to the colours that it may be made of
MARGIN = REACH + 2
FEWEST_SOLID = 8
MOST_COLOURS = 32


def main_colours(counts: pd.DataFrame, radius: float) -> list[int] | None:
    """The colours that fill areas, each standing for all within `radius`. None if they form a continuum."""
    solid = counts["solid"][counts["solid"] > 0].sort_values(ascending=False, kind="stable")
    rgb, weights = unpacked(solid.index.to_numpy()), solid.to_numpy()
    colours: list[int] = []
    close = total = 0
    left = np.arange(len(solid))
    for _ in range(8 * MOST_COLOURS):
        if weights[left].sum() < FEWEST_SOLID:
            return colours if close >= total * 0.6 and len(colours) <= MOST_COLOURS else None
        distances = np.linalg.norm(rgb[left] - rgb[left[0]], axis=1)
        if (members := weights[left[distances <= radius]].sum()) >= FEWEST_SOLID:
            if colours:  # the commonest colour is even in a photograph too, where it is glass
                close, total = close + weights[left[distances <= radius / 3]].sum(), total + members
            colours.append(int(solid.index[left[0]]))
        left = left[distances > radius]
    return None


def snapped(values: np.ndarray, colours: list[int]) -> np.ndarray:
    """Each pixel's position in `colours`: the nearest of those that really occur around it.

    Taking the nearest of all would draw, say, a grey line wherever black meets white.
    """
    import cv2

    codes, found = pd.factorize(values.ravel())
    codes = codes.reshape(values.shape)
    distances = np.linalg.norm(unpacked(found) - unpacked(np.array(colours))[:, None], axis=2).astype(
        np.float32
    )
    nearest = np.where(distances.min(axis=0) < 64, distances.argmin(axis=0), -1).astype(np.int8)[codes]
    best, choice = np.full(values.shape, np.inf, np.float32), np.zeros(values.shape, np.uint8)
    for position, distance in enumerate(distances):
        core = cv2.erode((nearest == position).view(np.uint8), np.ones((2, 2), np.uint8))
        around = cv2.dilate(core, np.ones((2 * REACH + 1,) * 2, np.uint8))
        cost = distance[codes] + np.float32(1000) * (around == 0)
        choice[cost < best] = position
        np.minimum(best, cost, out=best)
    return choice
