"""The texture family: a matrix of neighbouring grey levels inside each nucleus."""

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.analyses.morphometry.cooccurrence import NAMES, pair_statistics
from lobule.analyses.morphometry.nuclei import Nuclei
from lobule.analyses.morphometry.summaries import Features, Samples, summarised
from lobule.annotations.scanline import PolygonPainter
from lobule.frame import Box, Window
from lobule.slides import Slide

QUANTITIES = tuple(f"texture_{name}" for name in NAMES)
LEVELS = 32
BLOCK = 512
# Interpolating blurs, so a scale this near to a whole number of the slide's pixels is taken to be it.
NEAR_WHOLE = 0.1


def measure_texture(nuclei: Nuclei, slide: Slide, texture_mpp: float) -> Samples:
    """NaN on a slide whose pixels are too coarse to hold texture of this scale."""
    values = np.full((len(QUANTITIES), len(nuclei)), np.nan)
    step = texture_mpp / nuclei.mpp
    if abs(round(step) / step - 1) <= NEAR_WHOLE:
        step = round(step)
    if step >= 1:
        bounds = shapely.bounds(nuclei.outlines) / step
        for near in pd.DataFrame(bounds[:, :2] // BLOCK).groupby([0, 1]).indices.values():
            box = Box.around((*bounds[near, :2].min(axis=0), *bounds[near, 2:].max(axis=0)))
            # The spare column and row keep a pixel's neighbours from wrapping round.
            window = Window(0, 0, 0, 0, step).part(box.x, box.y, box.width + 1, box.height + 1)
            values[:, near] = _within(slide.read_window(window), window, nuclei.outlines[near])
    return dict(zip(QUANTITIES, values, strict=True))


def texture_features(samples: Samples) -> Features:
    return summarised(samples, QUANTITIES, ("mean", "sd"))


def _within(rgb: np.ndarray, window: Window, outlines: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).ravel() // (256 // LEVELS)
    painted = np.append(PolygonPainter(outlines).paint(window), np.int32(0))
    inside = np.flatnonzero(painted)
    owner = painted[inside]
    pairs = []
    for offset in (1, window.width - 1, window.width, window.width + 1):
        pixels = inside[painted[inside + offset] == owner]
        pairs.append((painted[pixels] - 1, grey[pixels], grey[pixels + offset]))
    owner, first, second = map(np.concatenate, zip(*pairs, strict=True))
    return pair_statistics(owner, first, second, len(outlines), LEVELS)
