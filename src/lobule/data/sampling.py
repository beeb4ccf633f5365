"""Training patches: drawn from several patients' tiles, warped, and varied in stain, blur and noise."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg

from lobule.annotations import IGNORE
from lobule.data.store import CHUNK, PatientTiles
from lobule.errors import UserError, listed
from lobule.settings import Augmentation

# A decoded chunk takes half a megabyte.
CHUNKS_CACHED = 1024

# The warp is smooth, so it is computed at every 16th pixel and interpolated.
STEP = 16

# Optical densities of haematoxylin and eosin (Ruifrok and Johnston 2001), and what neither explains.
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])
STAINS = np.column_stack([HAEMATOXYLIN, EOSIN, np.cross(HAEMATOXYLIN, EOSIN)])
UNMIX = np.linalg.inv(STAINS)
# Densities across the range of stained tissue, from bare glass to dark nuclei.
TISSUE = np.array(list(product((0, 0.2, 0.5, 1, 2), (0, 0.15, 0.4, 0.8), (-0.1, 0.1)))) @ STAINS.T
TISSUE_FIT = np.linalg.pinv(np.column_stack([255 * np.exp(-TISSUE), np.ones(len(TISSUE))]))
BLURRED_SHARE = NOISY_SHARE = 0.25
NOISE_DEVIATION = 32
JPEG_QUALITIES = 30, 90
# Brightness, and two axes of colour at right angles to it.
OPPONENTS = np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]]) / np.sqrt([[3], [2], [6]])

UNCHANGED = Augmentation(flips=False, rotation=0, scale=0, distortion=0, stain=0, blur=0, noise=0)
ROOM_STEPS = 16


@lru_cache(CHUNKS_CACHED)
def decoded(tiles: PatientTiles, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A chunk's pixels and targets, each widened to four channels so that one pixel is one machine word."""
    pixels, targets = tiles.decode(index)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), np.pad(
        targets, ((0, 0), (0, 0), (0, 4 - targets.shape[2]))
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
    """A rectangle of a slide's tiles, as RGBA pixels and four channels of targets.

    What was not stored is white, and its class is `IGNORE`.

    Args:
        slide: The slide's number in the patient's file.
        mirrored: How many pixels to add by reflection above, below, before and after.
    """
    above, below, before, after = mirrored
    height, width = bottom - top, right - left
    padded = np.empty((2, above + height + below, before + width + after, 4), np.uint8)
    pixels, targets = padded[:, above : above + height, before : before + width]
    for row in range(top - top % CHUNK, bottom, CHUNK):
        for column in range(left - left % CHUNK, right, CHUNK):
            x, y = max(left, column), max(top, row)
            x_end, y_end = min(right, column + CHUNK), min(bottom, row + CHUNK)
            into = np.s_[y - top : y_end - top, x - left : x_end - left]
            index = tiles.index_at.get((slide, column, row))
            if index is None:
                pixels[into], targets[into] = 255, IGNORE
            else:
                taken = np.s_[y - row : y_end - row, x - column : x_end - column]
                pixels[into], targets[into] = (part[taken] for part in decoded(tiles, index))
    if any(mirrored):
        cv2.copyMakeBorder(pixels, *mirrored, cv2.BORDER_REFLECT, padded[0])
        cv2.copyMakeBorder(targets, *mirrored, cv2.BORDER_REFLECT, padded[1])
    return padded[0], padded[1]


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
    """RGBA pixels and targets of a random view centred on (x, y).

    Flips, rotation, scale and lens distortion are one resampling. The image is mirrored at its edges.
    """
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
    pixels, targets = crop(tiles, slide, left, top, right, bottom, (above, below, before, after))
    # OpenCV puts whole coordinates at pixel centres.
    source -= complex(left - before + 0.5, top - above + 0.5)
    columns, rows = _dense(source.real, side), _dense(source.imag, side)
    # Four channels of targets move as one 32-bit word.
    warped_targets = cv2.remap(targets.view(np.float32), columns, rows, cv2.INTER_NEAREST)
    return cv2.remap(pixels, columns, rows, cv2.INTER_LINEAR), warped_targets[..., None].view(np.uint8)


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


def vary_appearance(pixels: np.ndarray, strength: Augmentation, random: np.random.Generator) -> np.ndarray:
    """An RGB patch with a random change of stain and colour, and sometimes with blur, noise or compression."""
    if strength.stain:
        pixels = restain(pixels, *random_staining(strength.stain, random))
    if strength.colour:
        pixels = recolour(pixels, strength.colour, random)
    if strength.blur and random.random() < BLURRED_SHARE:
        pixels = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.3, 1) * strength.blur)
    if strength.noise and random.random() < NOISY_SHARE:
        side = len(pixels)
        x, y = random.integers(side, size=2)
        gain = random.uniform(0.25, 1) * strength.noise * 255 / NOISE_DEVIATION
        pixels = cv2.addWeighted(pixels, 1, _noise(side)[y : y + side, x : x + side], gain, -128 * gain)
    if strength.jpeg and random.random() < strength.jpeg:
        quality = int(random.integers(*JPEG_QUALITIES))
        pixels = simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420"))
    return pixels


def recolour(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    """Turn the hue by up to `strength` radians, and scale the saturation and the contrast."""
    hue, saturation, contrast = random.uniform(-1, 1, 3)
    turn = (1 + 2 * strength) ** saturation * np.exp(1j * strength * hue)
    colours = OPPONENTS.T @ [[1, 0, 0], [0, turn.real, -turn.imag], [0, turn.imag, turn.real]] @ OPPONENTS
    gain, mean = (1 + strength) ** contrast, colours @ cv2.mean(pixels)[:3]
    return cv2.transform(pixels, np.column_stack([gain * colours, (1 - gain) * mean]))


def random_staining(strength: float, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random change of staining, as arguments for `restain`.

    The matrix of densities has more or less of each stain, in a slightly different hue. The offset is another lamp.
    """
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


class Placing(NamedTuple):
    """Where a patch lies, for a task that labels it as a whole by the pixel drawn for its centre.

    Attributes:
        jitter: How many pixels the centre may be off.
        largest: A patch may show a square up to this many times its side, as far as there is room. The room is
            that pixel's second target, in `ROOM_STEPS` to a side.
    """

    jitter: int
    largest: float = 1.0


def centre_weights(patients: Sequence[PatientTiles], balanced: bool) -> np.ndarray:
    """How likely each class of each chunk is to be drawn.

    When `balanced`, every class is equally often at the centre, and a patient's share of a class grows with
    the square root of their area of it, so one large slide can't drown the others. Otherwise every reviewed
    pixel is equally likely.
    """
    weights = np.concatenate([tiles.class_pixels for tiles in patients]).astype(float)
    if balanced:
        weights /= np.sqrt([np.maximum(tiles.class_pixels.sum(axis=0), 1) for tiles in patients]).repeat(
            [len(tiles.places) for tiles in patients], axis=0
        )
        weights /= np.maximum(weights.sum(axis=0), 1)
    return weights


class PatchSampler:
    """Draws augmented patches from patients' tiles.

    Each patch is a pure function of its random generator, so workers and restarts can't repeat or shift it.

    Args:
        side: Of a patch, in pixels.
        balanced: See `centre_weights`.
        placing: Given for a task that labels a patch as a whole.
    """

    def __init__(
        self,
        patients: Sequence[PatientTiles],
        side: int,
        strength: Augmentation,
        balanced: bool,
        placing: Placing | None = None,
    ) -> None:
        self.side, self.strength, self.placing = side, strength, placing
        self.chunks = [(tiles, index) for tiles in patients for index in range(len(tiles.places))]
        if not any(tiles.class_pixels.any() for tiles in patients):
            files = listed(tiles.path.stem for tiles in patients)
            fits_inside = placing and not placing.jitter
            narrow = " Outlines must hold a whole patch: lower `scale` or `patch`." if fits_inside else ""
            raise UserError(
                f"No reviewed pixel belongs to patient {files}. Look at them with `lobule check`.{narrow}"
            )
        weights = centre_weights(patients, balanced)
        self.classes = weights.shape[1]
        self.cumulative = np.cumsum(weights)

    def draw(self, random: np.random.Generator) -> tuple[int, int]:
        """Choose a chunk, and the class in it on which to centre a patch."""
        drawn = np.searchsorted(self.cumulative, random.random() * self.cumulative[-1], side="right")
        return divmod(int(drawn), self.classes)

    def cut(self, chunk: int, label: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A patch centred on a random pixel of this class in this chunk.

        Returns RGB pixels and four channels of targets, both uint8 (side, side, channels). With a `placing`, the
        targets are those of that one pixel.
        """
        (tiles, index), placing = self.chunks[chunk], self.placing
        stored = decoded(tiles, index)[1]
        candidates = np.flatnonzero(cv2.extractChannel(stored, 0) == label)
        y, x = divmod(int(candidates[random.integers(len(candidates))]), stored.shape[1])
        slide, column, row = tiles.places[index]
        # Off centre, or a dense network would learn that the middle of a patch is special.
        jitter = placing.jitter if placing else self.side // 4
        dx, dy = random.integers(-jitter, jitter, size=2, endpoint=True)
        zoom = 1.0
        if placing and placing.largest > 1:
            zoom = min(placing.largest, stored[y, x, 1] / ROOM_STEPS) ** random.random()
        pixels, targets = warped_patch(
            tiles, slide, column + x + dx, row + y + dy, self.side, self.strength, random, zoom
        )
        pixels = vary_appearance(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), self.strength, random)
        return pixels, stored[y : y + 1, x : x + 1] if placing else targets

    def patch(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One random patch, as `cut` gives it."""
        return self.cut(*self.draw(random), random)

    def batch(self, size: int, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The stacked pixels and targets of `size` patches, which depend on `seed` alone."""
        random = np.random.default_rng(seed)
        pixels, targets = zip(*(self.patch(random) for _ in range(size)), strict=True)
        return np.stack(pixels), np.stack(targets)
