"""PNG and JPEG files, which can only be decoded whole."""

import imagecodecs
import numpy as np
import simplejpeg
from PIL import ImageFile as Pillow
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from lobule.slides.cache import PICTURES
from lobule.slides.formats import ImageFile, check_piece_size, damaged, decoding
from lobule.slides.plane import Plane

END_MARKERS = {"png": b"IEND", "jpeg": b"\xff\xd9"}
LONGEST_TRAILER = 1 << 16
PACKED_GREY_BITS = {"1": 1, "L;2": 2, "L;4": 4}


class Picture(Plane):
    def __init__(self, file: ImageFile) -> None:
        self._file = file
        with decoding(file.path), self._header() as image:
            self.width, self.height = self.tile_width, self.tile_height = image.size
            check_piece_size(file.path, *image.size)
            self._check_end()
            self.lossy = file.kind == "jpeg"
            stored = image.mode if self.lossy else str(image.tile[0].args)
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
        return (PngImageFile if self._file.kind == "png" else JpegImageFile)(self._file.path)

    def _check_end(self) -> None:
        path = self._file.path
        with path.open("rb") as stream:
            stream.seek(max(0, path.stat().st_size - LONGEST_TRAILER))
            if END_MARKERS[str(self._file.kind)] not in stream.read():
                raise damaged(path, "its end marker is missing")

    def _decode(self) -> np.ndarray:
        path = self._file.path
        with decoding(path):
            if self.lossy:
                samples = decode_jpeg(path.read_bytes(), self.channels)
            elif self.bits == 16:  # Pillow would keep 8 bits of colour.
                samples = imagecodecs.png_decode(path.read_bytes())
            else:
                with self._header() as image:
                    samples = np.asarray(image).astype(np.uint8, copy=False)
                if self.bits in (2, 4):  # Pillow stretches these to 255.
                    samples = samples >> (8 - self.bits)
            return samples.reshape(self.height, self.width, -1)[..., : self.channels]


def decode_jpeg(data: bytes, channels: int) -> np.ndarray:
    """Strictly: other decoders paint the damaged part of a JPEG grey and carry on."""
    return simplejpeg.decode_jpeg(data, "RGB" if channels == 3 else "GRAY", strict=True)


def _palette(image: Pillow.ImageFile) -> np.ndarray:
    assert image.palette is not None
    colours = np.frombuffer(bytes(image.palette.palette), np.uint8).reshape(-1, 3)
    opacity = np.full(len(colours), 255, np.uint8)
    transparency = image.info.get("transparency", b"")
    if isinstance(transparency, int):
        opacity[transparency] = 0
    else:
        opacity[: len(transparency)] = list(transparency)
    return np.column_stack([colours, opacity])
