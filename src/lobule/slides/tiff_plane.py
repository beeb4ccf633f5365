"""Decoding the tiles or strips of one TIFF page. No file stays open between reads."""

import math
from io import FileIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from lobule.errors import UserError
from lobule.slides.cache import TILES
from lobule.slides.formats import ImageFile, check_piece_size, damaged, decoding
from lobule.slides.picture import decode_jpeg
from lobule.slides.plane import Plane

MODELS: dict[int, str] = {
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.MINISBLACK: "grey",
    PHOTOMETRIC.MINISWHITE: "inverted",
    PHOTOMETRIC.PALETTE: "palette",
}
ALPHAS: dict[int, str] = {EXTRASAMPLE.ASSOCALPHA: "premultiplied", EXTRASAMPLE.UNASSALPHA: "straight"}
LOSSY = ("JPEG", "JP2000", "WEBP")
# Aperio's tiles are RGB, and only the TIFF says so. This Adobe segment tells the JPEG decoder.
UNTRANSFORMED = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class TiffPlane(Plane):
    def __init__(self, file: ImageFile, page: TiffPage) -> None:
        self._file, self._name = file, str(file.path)
        self._key = (self._name, file.version, page.offset)
        compression = getattr(page.compression, "name", str(page.compression))
        if page.compression not in TIFF.DECOMPRESSORS or page.dtype is None:
            raise UserError(
                f"{file.path} has {page.bitspersample}-bit samples with compression {compression}, "
                "which can't be decoded. Export it with JPEG, LZW or deflate compression."
            )
        self.width, self.height, self.channels = page.imagewidth, page.imagelength, page.samplesperpixel
        self.tile_width = page.tilewidth or self.width
        self.tile_height = page.tilelength or page.rowsperstrip
        check_piece_size(file.path, self.tile_width, self.tile_height)
        self.dtype = np.dtype(np.uint8 if page.dtype == bool else page.dtype)
        self.bits = page.bitspersample
        self.lossy = any(name in compression for name in LOSSY)
        self._describe_colour(page)

        self._across = math.ceil(self.width / self.tile_width)
        self._count = self._across * math.ceil(self.height / self.tile_height)
        self._layers = self.channels if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        self._offsets, self._lengths = np.array(page.dataoffsets), np.array(page.databytecounts)
        if not len(self._offsets) == len(self._lengths) >= self._count * self._layers:
            raise damaged(file.path, "its list of tiles is incomplete")
        self._decode_segment, self._tables = page.decode, page.jpegtables
        self._jpeg_start = self._start_of_jpeg(page)

    def tile(self, column: int, row: int, shared: bool) -> np.ndarray | None:
        index = row * self._across + column
        if not self._lengths[index]:
            return None
        if not shared:
            return self._decode(column, row, index)
        return TILES.get((self._key, index), lambda: self._decode(column, row, index))

    def _describe_colour(self, page: TiffPage) -> None:
        photometric = page.photometric
        if photometric == PHOTOMETRIC.YCBCR and self.lossy and page.planarconfig == PLANARCONFIG.CONTIG:
            photometric = PHOTOMETRIC.RGB  # The codec converts it.
        self.model = MODELS.get(photometric, getattr(photometric, "name", str(photometric)))
        self.alpha = ALPHAS.get(page.extrasamples[0]) if page.extrasamples else None
        self.profile = page.iccprofile
        self.palette = None
        if self.model == "palette" and page.colormap is not None:
            colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            self.palette = np.column_stack([colours, np.full(len(colours), 255)]).astype(np.uint8)

    def _start_of_jpeg(self, page: TiffPage) -> bytes | None:
        """What replaces a tile's first marker to make it a whole JPEG; None for other kinds of tile."""
        if (page.compression, self.bits, self._layers) != (COMPRESSION.JPEG, 8, 1):
            return None
        if self.channels not in (1, 3):
            return None
        colour = UNTRANSFORMED if page.photometric == PHOTOMETRIC.RGB else b""
        return b"\xff\xd8" + colour + (self._tables or b"")[2:-2]

    def _decode(self, column: int, row: int, index: int) -> np.ndarray:
        with decoding(self._file.path):
            layers = [self._segment(index + layer * self._count) for layer in range(self._layers)]
            samples = layers[0] if len(layers) == 1 else np.dstack(layers)
        height = min(self.tile_height, self.height - row * self.tile_height)
        width = min(self.tile_width, self.width - column * self.tile_width)
        if samples[:height, :width].shape != (height, width, self.channels):
            raise damaged(self._file.path, f"tile {index} has the wrong size")
        return samples

    def _segment(self, index: int) -> np.ndarray:
        length = self._lengths.item(index)
        with FileIO(self._name) as stream:
            stream.seek(self._offsets.item(index))
            data = stream.read(length)
        if len(data) < length:
            raise EOFError(f"tile {index} ends early")
        if self._jpeg_start:
            return decode_jpeg(self._jpeg_start + data[2:], self.channels)
        samples = self._decode_segment(data, index, jpegtables=self._tables)[0]
        assert samples is not None
        return samples[0].astype(self.dtype, copy=False)
