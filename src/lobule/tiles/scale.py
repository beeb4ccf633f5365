"""The resolution at which a model sees slides."""

import math
from dataclasses import dataclass

from lobule.errors import UserError
from lobule.slides import Slide

# Scanners' nominal 0.25 and 0.5 um/px are off by about this much. Resampling for it would only blur.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Scale:
    """Microns per pixel; or, for a model that works in pixels, image pixels per model pixel."""

    mpp: float | None
    pixels: float = 1.0

    def downsample(self, slide: Slide) -> float:
        return self.pixels if self.mpp is None else self.downsample_at(slide.require_mpp())

    def downsample_at(self, mpp: float | None) -> float:
        if self.mpp is None or mpp is None:
            return self.pixels
        exact = self.mpp / mpp
        nearest = 2.0 ** round(math.log2(exact))
        return nearest if abs(exact / nearest - 1) <= TOLERANCE else exact

    def pixels_in(self, microns: float) -> float:
        if self.mpp is None:
            raise UserError(
                "This task measures in microns. Give the images' pixel size as `mpp`, and leave `scale` in microns."
            )
        return microns / self.mpp

    def __str__(self) -> str:
        return f"{self.mpp:g} µm/px" if self.mpp else f"1/{self.pixels:g} of the images' size (no pixel size)"
