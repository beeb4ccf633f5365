"""Stain, blur and noise."""

from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from lobule.settings import Augmentation

# Optical densities of haematoxylin and eosin (Ruifrok and Johnston 2001), and what neither explains.
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])
STAINS = np.column_stack([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
UNMIX = np.linalg.inv(STAINS)
# Densities across the range of stained tissue, from bare glass to dark nuclei.
TISSUE = np.array(list(product((0, 0.2, 0.5, 1, 2), (0, 0.15, 0.4, 0.8), (-0.1, 0.1)))) @ STAINS.T
TISSUE_FIT = np.linalg.pinv(np.column_stack([255 * np.exp(-TISSUE), np.ones(len(TISSUE))]))
BLURRED_SHARE = NOISY_SHARE = 0.25
NOISE_DEVIATION = 32


def vary_appearance(pixels: np.ndarray, strength: Augmentation, random: np.random.Generator) -> np.ndarray:
    if strength.stain:
        pixels = restain(pixels, *random_staining(strength.stain, random))
    if strength.blur and random.random() < BLURRED_SHARE:
        pixels = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.3, 1) * strength.blur)
    if strength.noise and random.random() < NOISY_SHARE:
        side = len(pixels)
        x, y = random.integers(side, size=2)
        gain = random.uniform(0.25, 1) * strength.noise * 255 / NOISE_DEVIATION
        pixels = cv2.addWeighted(pixels, 1, _noise(side)[y : y + side, x : x + side], gain, -128 * gain)
    return pixels


def random_staining(strength: float, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """More or less of each stain in a slightly different hue, as a matrix of densities; and another lamp."""
    amounts = (1 + strength) ** random.uniform(-1, 1, 3)
    hues = STAINS + random.uniform(-1, 1, (3, 3)) * strength / 4
    lamp = (random.uniform(-1, 1) + random.uniform(-0.3, 0.3, 3)) * strength / 4
    return (hues * amounts) @ UNMIX, lamp


def restain(pixels: np.ndarray, matrix: np.ndarray, lamp: np.ndarray) -> np.ndarray:
    """Map optical density d to `matrix @ d + lamp`, by the affine map of RGB that best does so for tissue.

    That is a few levels off, and five times as fast as taking every pixel's logarithm.
    """
    return cv2.transform(pixels, (TISSUE_FIT @ (255 * np.exp(-TISSUE @ matrix.T - lamp))).T)


@lru_cache
def _noise(side: int) -> np.ndarray:
    """Drawing noise for every patch would cost more than all the rest, so patches take parts of one field."""
    field = np.random.default_rng(0).standard_normal((2 * side, 2 * side, 3), np.float32)
    return np.round(128 + field * NOISE_DEVIATION).clip(1, 255).astype(np.uint8)
