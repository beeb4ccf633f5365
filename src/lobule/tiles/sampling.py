"""Random patches from several patients' tiles."""

from collections.abc import Sequence

import cv2
import numpy as np

from lobule.errors import UserError, listed
from lobule.settings import Augmentation
from lobule.tiles.appearance import vary_appearance
from lobule.tiles.crops import decoded
from lobule.tiles.store import PatientTiles
from lobule.tiles.warping import warped_patch

UNCHANGED = Augmentation(flips=False, rotation=0, scale=0, distortion=0, stain=0, blur=0, noise=0)


class PatchSampler:
    """Each patch is a pure function of its generator, so workers and restarts can't repeat or shift it.

    When `balanced`, every class is equally often at the centre, and a patient's share of a class grows with
    the square root of their area of it, so one large slide can't drown the others. Otherwise every reviewed
    pixel is equally likely.
    """

    def __init__(
        self, patients: Sequence[PatientTiles], side: int, strength: Augmentation, balanced: bool
    ) -> None:
        self.side, self.strength = side, strength
        self.chunks = [(tiles, index) for tiles in patients for index in range(len(tiles.places))]
        self.reviewed_pixels = int(sum(tiles.class_pixels.sum() for tiles in patients))
        if not self.reviewed_pixels:
            files = listed(tiles.path.stem for tiles in patients)
            raise UserError(
                f"No reviewed pixel belongs to patient {files}. Look at them with `lobule check`."
            )
        weights = np.concatenate([tiles.class_pixels for tiles in patients]).astype(float)
        if balanced:
            weights /= np.sqrt([np.maximum(tiles.class_pixels.sum(axis=0), 1) for tiles in patients]).repeat(
                [len(tiles.places) for tiles in patients], axis=0
            )
            weights /= np.maximum(weights.sum(axis=0), 1)
        self.classes = weights.shape[1]
        self.cumulative = np.cumsum(weights)

    def patch(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """RGB pixels and four label planes, both uint8 (side, side, channels)."""
        drawn = np.searchsorted(self.cumulative, random.random() * self.cumulative[-1], side="right")
        chunk, label = divmod(int(drawn), self.classes)
        tiles, index = self.chunks[chunk]
        classes = cv2.extractChannel(decoded(tiles, index)[1], 0)
        candidates = np.flatnonzero(classes == label)
        y, x = divmod(int(candidates[random.integers(len(candidates))]), classes.shape[1])
        slide, column, row = tiles.places[index]
        # Off centre, or the network would learn that the middle of a patch is special.
        dx, dy = random.integers(-self.side // 4, self.side // 4, size=2, endpoint=True)
        pixels, planes = warped_patch(
            tiles, slide, column + x + dx, row + y + dy, self.side, self.strength, random
        )
        return vary_appearance(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), self.strength, random), planes

    def batch(self, size: int, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(seed)
        pixels, planes = zip(*(self.patch(random) for _ in range(size)), strict=True)
        return np.stack(pixels), np.stack(planes)
