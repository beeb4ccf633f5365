"""The back end for scanners' own formats."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openslide

from lobule.errors import UserError
from lobule.frame import Box
from lobule.slides.formats import OPEN_FILES, TILES, ImageFile, decoding
from lobule.slides.plane import on_white, spans
from lobule.slides.source import PixelSource, SlideFacts, fits_padded, from_properties, levels_of

BLOCK = 256
PER_FRAME_GROUPS = 0x52009230  # From this DICOM tag on, a header grows with the slide.
DEVICE_PROPERTIES = (
    "aperio.ScanScope ID",
    "hamamatsu.Product",
    "leica.device-model",
    "philips.DICOM_DEVICE_SERIAL_NUMBER",
    "dicom.ManufacturerModelName",
    "tiff.Model",
)


class OpenSlideSource(PixelSource):
    """A slide that OpenSlide decodes."""

    def __init__(self, file: ImageFile) -> None:
        self._file = file
        with decoding(file.path):
            self._handle = openslide.OpenSlide(file.path)
            # Otherwise each open slide would keep 32 MB of its own.
            self._handle.set_cache(OPEN_FILES.get("openslide", lambda: openslide.OpenSlideCache(64 << 20)))
            properties = dict(self._handle.properties)
        sizes, is_dicom = self._handle.level_dimensions, properties["openslide.vendor"] == "dicom"
        self.facts = SlideFacts(
            levels=levels_of(sizes, _dicom_downsamples(file.path, properties, sizes) if is_dicom else None),
            bounds=_bounds(properties, *self._handle.dimensions),
            pixel_size=from_properties(properties),
            scanner=_scanner(properties),
            whole_slide=True,
            properties=properties,
        )
        if is_dicom:  # A truncated file lacks its last frame.
            for number, (width, height) in enumerate(sizes):
                self.read(number, Box(width - 1, height - 1, 1, 1))

    def read(self, level: int, box: Box) -> np.ndarray:
        if self._handle.level_downsamples[level].is_integer():
            return self._region(level, box)
        # OpenSlide takes whole level-0 coordinates, and interpolates when they fall between a level's
        # pixels. Asking only for fixed blocks makes each pixel independent of where a read began.
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        width, height = self._handle.level_dimensions[level]
        for row, down, block_rows in spans(box.y, box.height, BLOCK, height):
            for column, across, block_columns in spans(box.x, box.width, BLOCK, width):
                block = Box(column * BLOCK, row * BLOCK, BLOCK, BLOCK)
                pixels = TILES.get((self._file, level, block), partial(self._region, level, block))
                rgb[down, across] = pixels[block_rows, block_columns]
        return rgb

    def _region(self, level: int, box: Box) -> np.ndarray:
        downsample = self._handle.level_downsamples[level]
        corner = round(box.x * downsample), round(box.y * downsample)
        with decoding(self._file.path):
            try:
                return on_white(np.asarray(self._handle.read_region(corner, level, (box.width, box.height))))
            except openslide.OpenSlideError:
                OPEN_FILES.discard((self._file, "slide"))  # After one error a handle refuses every read.
                raise

    def profile(self) -> bytes | None:
        profile = self._handle.color_profile
        return profile.tobytes() if profile else None

    def files(self) -> tuple[Path, ...]:
        path, properties = self._file.path, self.facts.properties
        vendor = properties["openslide.vendor"]
        if vendor == "mirax":
            others = {one for one in path.with_suffix("").iterdir() if one.suffix.lower() in (".dat", ".ini")}
        elif vendor == "dicom":
            others = set(_dicom_series(path, properties))
        else:
            parts = ("hamamatsu.ImageFile", "hamamatsu.MapFile")
            others = {path.parent / name for key, name in properties.items() if key.startswith(parts)}
        return tuple(sorted({path, *others}))


def _bounds(properties: Mapping[str, str], width: int, height: int) -> Box:
    whole = Box(0, 0, width, height)._asdict()
    return Box(*(int(properties.get(f"openslide.bounds-{name}", side)) for name, side in whole.items()))


def _scanner(properties: Mapping[str, str]) -> str:
    device = next((properties[name] for name in DEVICE_PROPERTIES if properties.get(name)), "")
    return f"{properties['openslide.vendor']} {device}".strip()


def _dicom_series(path: Path, properties: Mapping[str, str]) -> dict[Path, Any]:
    """The header of each file of the slide's series."""
    from pydicom.filereader import read_partial
    from pydicom.misc import is_dicom

    headers = {}
    for other in path.parent.iterdir():
        # As in OpenSlide, a neighbour that can't be parsed is no part of this slide.
        with suppress(UserError), decoding(other):
            if other.is_file() and is_dicom(other):
                with other.open("rb") as stream:
                    header = read_partial(stream, stop_when=lambda tag, *_: tag >= PER_FRAME_GROUPS)
                if header.get("SeriesInstanceUID") == properties["dicom.SeriesInstanceUID"]:
                    headers[other] = header
    return headers


def _dicom_downsamples(
    path: Path, properties: Mapping[str, str], sizes: Sequence[tuple[int, int]]
) -> list[float | None] | None:
    """Each level's downsample by its PixelSpacing. OpenSlide goes by sizes, which converters may have padded."""
    if len(sizes) == 1:
        return None
    spacings, tiles = {}, {}
    for header in _dicom_series(path, properties).values():
        with suppress(AttributeError, IndexError, TypeError, ValueError):
            size = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
            if header.ImageType[2] in ("VOLUME", "THUMBNAIL"):
                measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
                tiles[size], spacings[size] = (header.Columns, header.Rows), float(measures.PixelSpacing[1])
    if not (finest := spacings.get(sizes[0])):
        return None
    ratios = [spacings.get(size, 0) / finest for size in sizes]
    # Some converters copy the first level's spacing to all the others.
    return [
        ratio if ratio > 1 and fits_padded(sizes[0], size, ratio, tiles[size]) else None
        for size, ratio in zip(sizes, ratios, strict=True)
    ]
