"""A mask file as one number per pixel, whatever its channels."""

from collections.abc import Iterator

import numpy as np

from lobule.annotations.colours import packed
from lobule.annotations.source import Source
from lobule.frame import Window
from lobule.slides import open_raster

BLOCK_SIDE = 2048
GREY = 0x010101


class MaskPicture:
    """Values are 0xRRGGBB where `coloured`, and otherwise the file's own. Transparent pixels are 0."""

    def __init__(self, source: Source) -> None:
        self._raster = raster = open_raster(source.path)
        self.grid = Window(0, 0, raster.width, raster.height)
        self.lossy: bool = raster.lossy
        self.dtype = np.dtype(raster.dtype)
        if raster.channels > 4 or (raster.channels > 2 and self.dtype != np.uint8):
            raise source.error("a mask needs one channel, or 8-bit RGB. Save it with one number per pixel.")
        # Padded, since a file may use indices that its palette lacks.
        self.palette = None if raster.palette is None else np.pad(packed(raster.palette), (0, 256))
        self.coloured: bool = raster.channels > 2 or self.lossy
        self.has_alpha: bool = raster.channels in (2, 4)
        self.alpha_only = False  # for masks drawn in black on a clear sheet
        self.clear_seen = False

    def blocks(self) -> Iterator[Window]:
        return (block for _, _, block in self.grid.blocks(BLOCK_SIDE))

    def read(self, window: Window) -> np.ndarray:
        """Beyond the picture, its edge is repeated."""
        x, y, right, bottom = map(int, window.corners)
        left, top = max(x, 0), max(y, 0)
        width, height = min(right, self.grid.width) - left, min(bottom, self.grid.height) - top
        pixels = self._raster.read(left, top, width, height)
        values = packed(pixels[..., :3]) if pixels.shape[2] > 2 else pixels[..., 0]
        if self.coloured and pixels.shape[2] <= 2:
            values = values.astype(np.int32) * GREY if self.palette is None else self.palette[values]
        if self.has_alpha:
            opaque = pixels[..., -1] > 0
            self.clear_seen |= not opaque.all()
            values = opaque.astype(np.uint8) if self.alpha_only else values * opaque
        return np.pad(values, ((top - y, bottom - top - height), (left - x, right - left - width)), "edge")
