"""Stain, blur and noise."""

from functools import lru_cache

import cv2
import numpy as np

from lobule.settings import Augmentation

# Optical densities of haematoxylin and eosin (Ruifrok and Johnston 2001), and what neither explains.
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])
STAINS = np.column_stack([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
UNMIX = np.linalg.inv(STAINS)
# A byte's density, spread over 16 bits with room above and below, and the way back. Zero has a density too.
ZERO, UNIT = 8192, 4096
TO_DENSITY = np.round(ZERO - UNIT * np.log((np.arange(256) + 1) / 256)).astype(np.uint16)
FROM_DENSITY = np.clip(np.round(256 * np.exp((ZERO - np.arange(65536)) / UNIT) - 1), 0, 255).astype(np.uint8)
BLURRED_SHARE = NOISY_SHARE = 0.25
NOISE_LEVELS = 4


def vary_appearance(pixels: np.ndarray, strength: Augmentation, random: np.random.Generator) -> np.ndarray:
    if strength.stain:
        density = cv2.transform(cv2.LUT(pixels, TO_DENSITY), _restaining(strength.stain, random))
        pixels = cv2.LUT(density, FROM_DENSITY)
    if strength.blur and random.random() < BLURRED_SHARE:
        pixels = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.3, 1) * strength.blur)
    if strength.noise and random.random() < NOISY_SHARE:
        side = len(pixels)
        noise = _noise(side, strength.noise * random.integers(1, NOISE_LEVELS + 1) / NOISE_LEVELS)
        x, y = random.integers(side, size=2)
        pixels = cv2.add(pixels, noise[y : y + side, x : x + side], dtype=cv2.CV_8U)
    return pixels


def _restaining(strength: float, random: np.random.Generator) -> np.ndarray:
    """One affine map of density: more or less of each stain, in a slightly different hue, under another lamp."""
    amounts = (1 + strength) ** random.uniform(-1, 1, 3)
    hues = STAINS + random.uniform(-1, 1, (3, 3)) * strength / 4
    matrix = (hues * amounts) @ UNMIX
    lamp = (random.uniform(-1, 1) + random.uniform(-0.3, 0.3, 3)) * strength / 4
    return np.column_stack([matrix, ZERO * (1 - matrix.sum(axis=1)) + UNIT * lamp])


@lru_cache(4 * NOISE_LEVELS)
def _noise(side: int, deviation: float) -> np.ndarray:
    """Drawing noise for every patch would cost more than all the rest, so patches take parts of one field."""
    field = np.random.default_rng(0).standard_normal((2 * side, 2 * side, 3), np.float32)
    return np.clip(np.round(field * deviation * 255), -127, 127).astype(np.int8)
