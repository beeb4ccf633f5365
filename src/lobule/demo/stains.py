"""From amounts of two dyes to what each site's scanner records, and back."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

OPTICAL_BLUR_UM = 0.32
LEVELS_PER_DENSITY = 80


class Stain(NamedTuple):
    """Natural-log optical densities of red, green and blue per unit of dye, and the colour of bare glass."""

    haematoxylin: tuple[float, float, float]
    second: tuple[float, float, float]
    glass: tuple[int, int, int]


# The second dye is eosin here, and DAB below.
STAINS = {
    "north": Stain(haematoxylin=(1.08, 1.42, 0.74), second=(0.13, 0.86, 0.50), glass=(243, 241, 242)),
    "south": Stain(haematoxylin=(1.10, 1.32, 0.46), second=(0.09, 0.62, 0.22), glass=(244, 244, 249)),
}
COUNTERSTAINED = {
    "north": STAINS["north"]._replace(haematoxylin=(1.15, 1.05, 0.48), second=(0.55, 1.00, 1.45)),
    "south": STAINS["south"]._replace(haematoxylin=(1.10, 0.85, 0.32), second=(0.45, 0.92, 1.35)),
}


def scan(
    rng: Generator, haematoxylin: np.ndarray, second: np.ndarray, stain: Stain, mpp: float
) -> np.ndarray:
    """uint8 RGB by the Beer-Lambert law. Each slide's dyes stray a little from its site's."""
    dyes = np.array([stain.haematoxylin, stain.second]) * rng.lognormal(0, 0.1, (2, 1))
    dyes *= rng.lognormal(0, 0.035, dyes.shape)
    amounts = cv2.merge([cv2.convertScaleAbs(dye, alpha=100) for dye in (haematoxylin, second)])
    amounts = cv2.GaussianBlur(amounts, (0, 0), OPTICAL_BLUR_UM / mpp)
    density = cv2.transform(amounts, dyes.T * LEVELS_PER_DENSITY / 100)
    light = np.exp(-np.arange(256) / LEVELS_PER_DENSITY)[:, None, None] * stain.glass
    return cv2.LUT(density, light.round().astype(np.uint8))


def unmix(rgb: np.ndarray, stain: Stain) -> tuple[np.ndarray, np.ndarray]:
    """The amounts of the two dyes that explain a picture best."""
    densities = -np.log(np.arange(256).clip(1)[:, None, None] / stain.glass).astype(np.float32)
    amounts = cv2.transform(cv2.LUT(rgb, densities), np.linalg.pinv([stain.haematoxylin, stain.second]).T)
    haematoxylin, second = cv2.split(np.maximum(amounts, 0))
    return haematoxylin, second
