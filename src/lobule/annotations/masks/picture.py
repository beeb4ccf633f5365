"""A mask file as one number per pixel, whatever its channels."""

from collections.abc import Iterator
from tokenize import TokenError

import numpy as np

from lobule.annotations.colours import packed
from lobule.annotations.source import Source
from lobule.frame import Window
from lobule.slides import open_raster
from lobule.slides.picture import exif_orientation, is_one_bit

BLOCK_SIDE = 2048
GREY = 0x010101


class _ArrayRaster:
    """A NumPy file, as much of a `Raster` as a mask needs. It is mapped, not loaded, and never unpickled."""

    lossy, palette = False, None

    def __init__(self, source: Source) -> None:
        try:
            array: np.ndarray = np.lib.format.open_memmap(source.path, mode="r")
        except (ValueError, SyntaxError, TokenError) as problem:
            raise source.error(
                f"not an array of numbers ({problem}). Pickled objects, such as Cellpose's _seg.npy, aren't opened, "
                "since they can run code. Save the mask alone, with numpy.save."
            ) from None
        array = array[0] if array.ndim == 3 and len(array) == 1 else array
        array = array[..., None] if array.ndim == 2 else array
        is_rgb = (
            array.ndim == 3 and array.shape[2] == 3 and array.dtype == np.uint8 and array.max(initial=0) != 1
        )
        if array.dtype.kind not in "biuf" or not array.size or not (is_rgb or array.shape[2:] == (1,)):
            raise source.error(
                f"it holds {array.dtype} values of shape {array.shape}, and a mask is numbers of shape "
                "(height, width). Save each image's mask, or each class's, as a file of its own."
            )
        self._array = array
        self.height, self.width, self.channels = array.shape
        self.dtype = np.dtype(np.uint8) if array.dtype == bool else array.dtype.newbyteorder("=")

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        samples = np.array(self._array[y : y + height, x : x + width], self.dtype)
        return samples * np.uint8(255) if self._array.dtype == bool else samples


class MaskPicture:
    """Values are 0xRRGGBB where `coloured`, and otherwise the file's own. Transparent pixels are 0."""

    def __init__(self, source: Source) -> None:
        is_array = source.path.suffix.lower() == ".npy"
        self._raster = raster = _ArrayRaster(source) if is_array else open_raster(source.path)
        self.orientation = 1 if is_array else exif_orientation(source.path)
        self.grid = Window(0, 0, raster.width, raster.height)
        self.lossy: bool = raster.lossy
        self.dtype = np.dtype(raster.dtype)
        if raster.channels > 4 or (raster.channels > 2 and self.dtype != np.uint8):
            raise source.error("a mask needs one channel, or 8-bit RGB. Save it with one number per pixel.")
        # Padded, since a file may use indices that its palette lacks.
        self.palette = None if raster.palette is None else np.pad(packed(raster.palette), (0, 256))
        # ImageJ shows masks through a ramp from white to black, while its objects are 255 all the same.
        ramp = np.arange(255, -1, -1) * GREY
        self.inverting_lut = self.palette is not None and np.array_equal(self.palette[:256], ramp)
        self.one_bit = not is_array and is_one_bit(source.path)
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
