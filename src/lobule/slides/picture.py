"""PNG, JPEG and BMP files, which can only be decoded whole."""

import logging
import re
import struct
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from PIL import ExifTags, Image
from PIL import ImageFile as Pillow
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from lobule.slides.formats import PICTURES, ImageFile, check_piece_size, damaged, decoding, identify
from lobule.slides.plane import Plane

PARSERS: dict[str, type[Pillow.ImageFile]] = {"png": PngImageFile, "jpeg": JpegImageFile, "bmp": BmpImageFile}
END_MARKERS = {"png": b"IEND", "jpeg": b"\xff\xd9"}
LONGEST_TRAILER = 1 << 16
PACKED_GREY_BITS = {"1": 1, "L;2": 2, "L;4": 4}
_JPEG_MARKER, _START_OF_SCAN = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]"), b"\xff\xda"

# libpng warns of harmless faults in the metadata of many files.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


class Picture(Plane):
    """A plain image as a single tile, in its stored orientation."""

    def __init__(self, file: ImageFile) -> None:
        self._file = file
        with decoding(file.path), self._header() as image:
            self.width, self.height = self.tile_width, self.tile_height = image.size
            check_piece_size(file.path, *image.size)
            self._check_end()
            self.lossy = file.kind == "jpeg"
            stored = str(image.tile[0].args) if file.kind == "png" else image.mode
            self.bits = 16 if ";16" in stored else PACKED_GREY_BITS.get(stored, 8)
            self.dtype = np.dtype(np.uint16 if self.bits == 16 else np.uint8)
            self.channels = {"LA;16B": 2, "CMYK": 3}.get(stored, len(image.getbands()))
            self.alpha = "straight" if self.channels in (2, 4) else None
            self.palette = _palette(image) if image.mode == "P" else None
            self.model = "palette" if image.mode == "P" else "rgb" if self.channels > 2 else "grey"
            self.profile = image.info.get("icc_profile")

    def tile(self, column: int, row: int, shared: bool) -> np.ndarray:
        return PICTURES.get(self._file, self._decode)

    def _header(self) -> Pillow.ImageFile:
        # Not Image.open, whose process-wide size limit would override ours.
        return PARSERS[str(self._file.kind)](self._file.path)

    def _check_end(self) -> None:
        path = self._file.path
        if self._file.kind not in END_MARKERS:  # A BMP has none, and decoding finds a short file.
            return
        with path.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, 2) - LONGEST_TRAILER))
            if END_MARKERS[str(self._file.kind)] not in stream.read():
                raise damaged(path, "its end marker is missing")

    def _decode(self) -> np.ndarray:
        path = self._file.path
        with decoding(path):
            if self.lossy:
                samples = decode_jpeg(_without_spare_bytes(path.read_bytes()), self.channels)
            # Pillow is slower, and would keep 8 bits of 16.
            elif self.bits == 16 or (self._file.kind, self.model) == ("png", "rgb"):
                samples = imagecodecs.png_decode(path.read_bytes())
            else:
                with self._header() as image:
                    samples = np.asarray(image).astype(np.uint8, copy=False)
                if self.bits in (2, 4):  # Pillow stretches these to 255.
                    samples = samples >> (8 - self.bits)
            return samples.reshape(self.height, self.width, -1)[..., : self.channels]


def decode_jpeg(data: bytes, channels: int) -> np.ndarray:
    """Decode a JPEG, and raise if it is damaged. Other decoders paint the damaged part grey and carry on."""
    return simplejpeg.decode_jpeg(data, "RGB" if channels == 3 else "GRAY", strict=True)


def _without_spare_bytes(jpeg: bytes) -> bytes:
    """Some cameras pad between a header's segments. That harms no pixel, but the strict decoder refuses it."""
    segments, position = [jpeg[:2]], 2
    while (marker := _JPEG_MARKER.search(jpeg, position)) and marker[0] != _START_OF_SCAN:
        position = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        segments.append(jpeg[marker.start() : position])
    return b"".join([*segments, jpeg[marker.start() :]]) if marker else jpeg


def exif_orientation(path: Path) -> int:
    """How a plain image asks to be turned for display: 1, for not at all, to 8."""
    file, found = identify(path), None
    with decoding(path):
        if file.kind == "tiff":
            with tifffile.TiffFile(path) as tiff:
                found = tiff.pages.first.tags.valueof("Orientation")
        elif file.kind in PARSERS:
            with PARSERS[file.kind](path) as image:
                found = _orientation_in(image.info.get("exif", b""))
    return int(found) if isinstance(found, int) and 1 <= found <= 8 else 1


def _orientation_in(exif: bytes) -> object:
    """The orientation tag, or None if the EXIF is unreadable, in which case viewers ignore it too."""
    tags = Image.Exif()
    with suppress(SyntaxError, ValueError, struct.error):
        tags.load(exif)
        return tags.get(ExifTags.Base.Orientation)
    return None


def is_one_bit(path: Path) -> bool:
    """Whether an image has one bit per pixel, so that its 0 and 1 are shown as black and white."""
    file = identify(path)
    if file.kind != "tiff":
        return Picture(file).bits == 1
    with decoding(path), tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.bitspersample == 1


def _palette(image: Pillow.ImageFile) -> np.ndarray:
    assert image.palette is not None
    stored = image.palette.rawmode or image.palette.mode  # RGB in a PNG; BGR or BGRX in a BMP
    entries = np.frombuffer(bytes(image.palette.palette), np.uint8).reshape(-1, len(stored))
    colours = entries[:, [stored.index(channel) for channel in "RGB"]]
    opacity = np.full(len(colours), 255, np.uint8)
    transparency = image.info.get("transparency", b"")
    if isinstance(transparency, int):
        opacity[transparency] = 0
    else:
        opacity[: len(transparency)] = list(transparency)
    return np.column_stack([colours, opacity])
