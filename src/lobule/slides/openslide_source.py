"""The back end for scanners' own formats."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import openslide

from lobule.frame import Box
from lobule.slides import pixel_size
from lobule.slides.cache import OPEN_FILES, TILES
from lobule.slides.colour import on_white
from lobule.slides.formats import ImageFile, decoding
from lobule.slides.plane import spans
from lobule.slides.source import Facts, Source, levels_of

BLOCK = 256
DEVICE_PROPERTIES = (
    "aperio.ScanScope ID",
    "hamamatsu.Product",
    "leica.device-model",
    "philips.DICOM_DEVICE_SERIAL_NUMBER",
    "dicom.ManufacturerModelName",
    "tiff.Model",
)


class OpenSlideSource(Source):
    def __init__(self, file: ImageFile) -> None:
        self._file = file
        with decoding(file.path):
            self._handle = openslide.OpenSlide(file.path)
            # Otherwise each open slide would keep 32 MB of its own.
            self._handle.set_cache(OPEN_FILES.get("openslide", lambda: openslide.OpenSlideCache(64 << 20)))
            properties = dict(self._handle.properties)
        self.facts = Facts(
            levels=levels_of(self._handle.level_dimensions),
            bounds=_bounds(properties, *self._handle.dimensions),
            pixel_size=pixel_size.from_properties(properties),
            scanner=_scanner(properties),
            whole_slide=True,
            properties=properties,
        )
        if properties["openslide.vendor"] == "dicom":  # A truncated file lacks its last frame.
            for number, level in enumerate(self.facts.levels):
                self.read(number, Box(level.width - 1, level.height - 1, 1, 1))

    def read(self, level: int, box: Box) -> np.ndarray:
        if self._handle.level_downsamples[level].is_integer():
            return self._region(level, box)
        # OpenSlide takes whole level-0 coordinates, and interpolates when they fall between a level's
        # pixels. Asking only for fixed blocks makes each pixel independent of where a read began.
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        width, height = self.facts.levels[level][:2]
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
            series = properties["dicom.SeriesInstanceUID"]
            others = {one for one in path.parent.iterdir() if one.is_file() and _dicom_series(one) == series}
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


def _dicom_series(path: Path) -> str | None:
    from pydicom import dcmread
    from pydicom.misc import is_dicom

    with decoding(path):
        if not is_dicom(path):
            return None
        return dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).get(
            "SeriesInstanceUID"
        )
