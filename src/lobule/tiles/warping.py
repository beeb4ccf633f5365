"""Flips, rotation, scale and lens distortion, as one resampling of a crop."""

import math
from functools import lru_cache

import cv2
import numpy as np

from lobule.settings import Augmentation
from lobule.tiles.crops import crop
from lobule.tiles.store import PatientTiles

# The warp is smooth, so it is computed at every 16th pixel and interpolated.
STEP = 16


def warped_patch(
    tiles: PatientTiles,
    slide: int,
    x: float,
    y: float,
    side: int,
    strength: Augmentation,
    random: np.random.Generator,
    zoom: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """RGBA pixels and planes of a random view centred on (x, y). The image is mirrored at its edges."""
    lattice = _lattice(side)
    bulge = random.uniform(-strength.distortion, strength.distortion)
    zoom *= (1 + strength.scale) ** random.uniform(-1, 1)
    angle = math.radians(random.uniform(-strength.rotation, strength.rotation))
    if strength.flips:
        angle += random.integers(4) * math.pi / 2
        lattice = lattice.conj() if random.random() < 0.5 else lattice
    # As complex numbers: a positive bulge is barrel distortion and a negative one pincushion.
    source = lattice * (1 + bulge * np.abs(lattice / (side / 2)) ** 2 / 2) * (zoom * np.exp(1j * angle))
    source += complex(x, y)

    grid = tiles.slides[slide]
    left, right, before, after = _span(source.real, grid["width"])
    top, bottom, above, below = _span(source.imag, grid["height"])
    # Mirroring first keeps `remap` on its vectorised path, which is three times as fast.
    pixels, planes = crop(tiles, slide, left, top, right, bottom, (above, below, before, after))
    # OpenCV puts whole coordinates at pixel centres.
    source -= complex(left - before + 0.5, top - above + 0.5)
    columns, rows = _dense(source.real, side), _dense(source.imag, side)
    # Four planes move as one 32-bit word.
    warped_planes = cv2.remap(planes.view(np.float32), columns, rows, cv2.INTER_NEAREST)
    return cv2.remap(pixels, columns, rows, cv2.INTER_LINEAR), warped_planes[..., None].view(np.uint8)


@lru_cache
def _lattice(side: int) -> np.ndarray:
    """Centres of `STEP`-sized cells, about the patch's middle, with one more ring to interpolate against."""
    along = (np.arange(-1, side // STEP + 1) + 0.5) * STEP - side / 2
    return along[None, :] + 1j * along[:, None]


def _dense(coarse: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(coarse.astype(np.float32), (side + 2 * STEP,) * 2)[STEP:-STEP, STEP:-STEP]


def _span(coordinates: np.ndarray, size: int) -> tuple[int, int, int, int]:
    """The pixels that these coordinates reach, directly or mirrored, and how far they overshoot each end."""
    low, high = math.floor(coordinates.min()) - 1, math.ceil(coordinates.max()) + 1
    return max(0, min(low, 2 * size - high)), min(size, max(high, -low)), max(0, -low), max(0, high - size)
