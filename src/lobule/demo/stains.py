"""From amounts of haematoxylin and eosin to what each site's scanner records."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

OPTICAL_BLUR_UM = 0.32
LEVELS_PER_DENSITY = 80


class Stain(NamedTuple):
    """Natural-log optical densities of red, green and blue per unit of dye, and the colour of bare glass."""

    haematoxylin: tuple[float, float, float]
    eosin: tuple[float, float, float]
    glass: tuple[int, int, int]


STAINS = {
    "north": Stain(haematoxylin=(1.08, 1.42, 0.74), eosin=(0.13, 0.86, 0.50), glass=(243, 241, 242)),
    "south": Stain(haematoxylin=(1.10, 1.32, 0.46), eosin=(0.09, 0.62, 0.22), glass=(244, 244, 249)),
}


def scan(rng: Generator, haematoxylin: np.ndarray, eosin: np.ndarray, site: str, mpp: float) -> np.ndarray:
    """uint8 RGB by the Beer-Lambert law. Each slide's dyes stray a little from its site's."""
    stain = STAINS[site]
    dyes = np.array([stain.haematoxylin, stain.eosin]) * rng.lognormal(0, 0.1, (2, 1))
    dyes *= rng.lognormal(0, 0.035, dyes.shape)
    amounts = cv2.merge([cv2.convertScaleAbs(dye, alpha=100) for dye in (haematoxylin, eosin)])
    amounts = cv2.GaussianBlur(amounts, (0, 0), OPTICAL_BLUR_UM / mpp)
    density = cv2.transform(amounts, dyes.T * LEVELS_PER_DENSITY / 100)
    light = np.exp(-np.arange(256) / LEVELS_PER_DENSITY)[:, None, None] * stain.glass
    return cv2.LUT(density, light.round().astype(np.uint8))
