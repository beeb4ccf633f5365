"""Random patches from several patients' tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from lobule.errors import UserError, listed
from lobule.settings import Augmentation
from lobule.tiles.appearance import vary_appearance
from lobule.tiles.crops import decoded
from lobule.tiles.store import PatientTiles
from lobule.tiles.warping import warped_patch

UNCHANGED = Augmentation(flips=False, rotation=0, scale=0, distortion=0, stain=0, blur=0, noise=0)
ROOM_STEPS = 16


class Placing(NamedTuple):
    """For a task that labels a patch as a whole, by the pixel drawn for its centre.

    The centre is up to `jitter` pixels off. A patch may show a square up to `largest` times its side, as far as
    that pixel's second plane, in `ROOM_STEPS` to a side, says that there is room.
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
    """Each patch is a pure function of its generator, so workers and restarts can't repeat or shift it."""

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
            narrow = " Outlines must hold a whole patch: lower `scale` or `patch`." * bool(
                placing and not placing.jitter
            )
            raise UserError(
                f"No reviewed pixel belongs to patient {files}. Look at them with `lobule check`.{narrow}"
            )
        weights = centre_weights(patients, balanced)
        self.classes = weights.shape[1]
        self.cumulative = np.cumsum(weights)

    def draw(self, random: np.random.Generator) -> tuple[int, int]:
        """A chunk, and a class in it."""
        drawn = np.searchsorted(self.cumulative, random.random() * self.cumulative[-1], side="right")
        return divmod(int(drawn), self.classes)

    def cut(self, chunk: int, label: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """RGB pixels and four label planes, both uint8 (side, side, channels); with a `placing`, one pixel's planes."""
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
        pixels, planes = warped_patch(
            tiles, slide, column + x + dx, row + y + dy, self.side, self.strength, random, zoom
        )
        pixels = vary_appearance(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), self.strength, random)
        return pixels, stored[y : y + 1, x : x + 1] if placing else planes

    def patch(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.cut(*self.draw(random), random)

    def batch(self, size: int, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(seed)
        pixels, planes = zip(*(self.patch(random) for _ in range(size)), strict=True)
        return np.stack(pixels), np.stack(planes)
