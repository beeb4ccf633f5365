"""A slide or plain image, read at any scale."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL.ImageCms import ImageCmsTransform

from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.slides import pixel_size, resample
from lobule.slides.backends import source_of
from lobule.slides.cache import OPEN_FILES
from lobule.slides.colour import srgb_transform, to_srgb
from lobule.slides.formats import ImageFile, check_read_size, identify


class Slide:
    """Holds facts and no open file, so it can be kept by the thousand, pickled and shared by threads."""

    def __init__(self, file: ImageFile, mpp: float | None, icc: bool) -> None:
        self._file, self.path, self.icc = file, file.path, icc
        facts = source_of(file).facts
        self.width, self.height = facts.levels[0].width, facts.levels[0].height
        self.bounds: Box = facts.bounds
        self.scanner: str | None = facts.scanner
        self.whole_slide: bool = facts.whole_slide
        self.properties: Mapping[str, str] = facts.properties
        self._stated = facts.pixel_size
        self.mpp: float | None = None
        if mpp is not None:
            self.mpp = self._positive(mpp)
        elif self._stated and not pixel_size.objection(self._stated):
            self.mpp = sum(self._stated) / 2

    def __repr__(self) -> str:
        return f"Slide({self.path.name!r}, {self.width} x {self.height}, mpp={self.mpp})"

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """Every file that holds its pixels, in a fixed order."""
        return source_of(self._file).files()

    def require_mpp(self) -> float:
        if self.mpp is None:
            raise UserError(
                f"{self.path} {pixel_size.objection(self._stated)}. "
                "Give its microns per pixel as `mpp`, for example in the manifest's mpp column."
            )
        return self.mpp

    def read(self, x: float, y: float, width: int, height: int, mpp: float | None = None) -> np.ndarray:
        """uint8 RGB from level-0 corner (x, y). The size is in output pixels, each `mpp` microns wide."""
        downsample = 1.0 if mpp is None else self._positive(mpp) / self.require_mpp()
        return self.read_window(Window(x, y, width, height, downsample))

    def read_window(self, window: Window) -> np.ndarray:
        """A new uint8 RGB array, white wherever nothing was scanned."""
        check_read_size(self.path, window.width, window.height)
        if not (window.downsample > 0 and all(map(math.isfinite, window))):
            raise UserError(
                f"Can't read {window} from {self.path}. Give a finite corner and a positive scale."
            )
        if not (window.width and window.height):
            return np.empty((window.height, window.width, 3), np.uint8)
        rgb = resample.read_window(source_of(self._file), window)
        transform = self._srgb_transform() if self.icc else None
        return to_srgb(rgb, transform) if transform else rgb

    def thumbnail(self, max_side: int, region: Box | None = None) -> tuple[np.ndarray, Window]:
        """The region, by default the scanned bounds, shrunk to fit `max_side`, and its window."""
        if max_side < 1:
            raise UserError(f"A thumbnail of {self.path} needs a max_side of 1 or more, not {max_side}.")
        region = region or self.bounds
        window = region.window(max(1.0, max(region.width, region.height) / max_side))
        return self.read_window(window), window

    def _srgb_transform(self) -> ImageCmsTransform | None:
        file = self._file
        return OPEN_FILES.get((file, "icc"), lambda: srgb_transform(source_of(file).profile(), file.path))

    def _positive(self, mpp: float) -> float:
        if not 0 < mpp < math.inf:
            raise UserError(
                f"mpp={mpp} for {self.path} is not a pixel size. Give microns per pixel, such as 0.5."
            )
        return float(mpp)


def open_slide(path: str | Path, mpp: float | None = None, *, icc: bool = False) -> Slide:
    """Open a slide or plain image. `mpp` overrides the file's; `icc` converts its profile to sRGB."""
    return Slide(identify(path), mpp, icc)
