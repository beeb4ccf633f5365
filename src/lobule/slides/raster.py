"""Label images and probability maps: the stored numbers, with no colour conversion."""

from pathlib import Path

import numpy as np

from lobule.errors import UserError
from lobule.slides.cache import OPEN_FILES
from lobule.slides.formats import ImageFile, check_read_size, identify
from lobule.slides.picture import Picture
from lobule.slides.plane import ChannelStack, Plane
from lobule.slides.tiff_file import pyramid, stack_refused, whole_tiff
from lobule.slides.tiff_plane import TiffPlane
from lobule.slides.writing import SOFTWARE


class Raster:
    """Like a slide, it holds no open file. `palette` is uint8 RGB, a row per index, or None."""

    def __init__(self, file: ImageFile) -> None:
        self._file, self.path = file, file.path
        plane = self._plane()
        self.width, self.height, self.channels = plane.width, plane.height, plane.channels
        self.dtype, self.lossy = plane.dtype, plane.lossy
        self.palette = None if plane.palette is None else plane.palette[:, :3].copy()

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """A new (height, width, channels) array, zero outside the image and in missing tiles."""
        check_read_size(self.path, width, height)
        samples = np.zeros((height, width, self.channels), self.dtype)
        for place, piece in self._plane().pieces(x, y, width, height):
            if piece is not None:
                samples[place] = piece
        return samples

    def _plane(self) -> Plane:
        return OPEN_FILES.get((self._file, "raster"), lambda: _open_plane(self._file))


def open_raster(path: str | Path) -> Raster:
    return Raster(identify(path))


def _open_plane(file: ImageFile) -> Plane:
    if file.kind is None:
        raise UserError(
            f"{file.path} is not a PNG, JPEG, BMP or TIFF file. Save label images as PNG or TIFF."
        )
    if file.kind != "tiff":
        return Picture(file)
    with whole_tiff(file.path) as tiff:
        pages = pyramid(tiff, file.path)[0].pages
        if len(pages) == 1:
            return TiffPlane(file, pages[0])
        # In another tool's label image, the channels would be mistaken for colours.
        if pages[0].software != SOFTWARE:
            raise stack_refused(file.path, len(pages))
        return ChannelStack([TiffPlane(file, page) for page in pages], "channels")
