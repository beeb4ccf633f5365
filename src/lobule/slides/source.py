"""What a back end provides: facts about a slide, such as its pixel size, and each level's own pixels."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree
from tifffile import RESUNIT, TiffFile, TiffPage

from lobule.errors import UserError, listed
from lobule.frame import Box

# Attributes that only a fluorescence channel has in OME-XML.
FLUORESCENCE = ("Fluor", "EmissionWavelength", "ExcitationWavelength")
# Names that only number a channel, as converters make them up.
NUMBERED = re.compile(r"(c|ch|channel)?[\d\s:_-]*")

Stated = tuple[float, float] | None  # microns across and down

# From 100x oil to a 1x overview. Printers' resolutions, up to 2,400 dpi, all lie above this.
SMALLEST, LARGEST = 0.05, 10.0
SQUARE_WITHIN = 0.01  # how far the two sides of a pixel may differ, as a share
MICRONS = {  # in each unit
    "nm": 1e-3,
    "µm": 1,
    "μm": 1,
    "um": 1,
    "micron": 1,
    "microns": 1,
    "\\u00B5m": 1,
    "mm": 1e3,
    "cm": 1e4,
}
TIFF_UNITS = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3, RESUNIT.MICROMETER: 1}

ROUNDING = 0.005  # the relative error that a stated downsample may have


class Level(NamedTuple):
    """One level of a pyramid: its size, and how many level-0 pixels each of its pixels spans."""

    width: int
    height: int
    downsample_x: float
    downsample_y: float


class SlideFacts(NamedTuple):
    """What a file says about its slide. `Slide` describes the fields."""

    levels: tuple[Level, ...]
    bounds: Box
    pixel_size: Stated
    scanner: str | None
    whole_slide: bool
    properties: Mapping[str, str]


class PixelSource(ABC):
    """A back end: it decodes one open file's pixels, level by level."""

    facts: SlideFacts

    @abstractmethod
    def read(self, level: int, box: Box) -> np.ndarray:
        """A new RGB array for a box that is given in the level's own pixels and lies inside it."""

    @abstractmethod
    def profile(self) -> bytes | None:
        """The embedded ICC profile."""

    @abstractmethod
    def files(self) -> tuple[Path, ...]:
        """Every file that holds pixels."""


def levels_of(
    sizes: Sequence[tuple[int, int]], stated: Sequence[float | None] | None = None
) -> tuple[Level, ...]:
    """A pyramid's levels from their stored sizes, largest first.

    Some formats pad each level to whole tiles, so that sizes say little about scale. `stated` gives the
    downsamples that are known in another way.
    """
    stated = stated or [None] * len(sizes)
    return tuple(_level(sizes[0], size, downsample) for size, downsample in zip(sizes, stated, strict=True))


def fits_padded(full: Sequence[int], size: Sequence[int], downsample: float, tile: Sequence[int]) -> bool:
    """Whether a level of this size can be the full image, shrunk by `downsample` and padded by under a tile."""
    # The full image may be padded too, and the stated downsample rounded.
    return all(
        (whole - step) / downsample * (1 - ROUNDING) < side < whole / downsample * (1 + ROUNDING) + step
        for whole, side, step in zip(full, size, tile, strict=True)
    )


def _level(full: tuple[int, int], size: tuple[int, int], stated: float | None) -> Level:
    by_size = Level(*size, *_downsamples(full, size))
    if stated is None:
        return by_size
    # A ratio of two rounded pixel sizes is less exact than the whole factor or the sizes that it agrees with.
    nearest = min(by_size.downsample_x, round(stated), key=lambda exact: abs(exact - stated))
    downsample = nearest if math.isclose(nearest, stated, rel_tol=ROUNDING) else stated
    if downsample == by_size.downsample_x and math.isclose(
        downsample, by_size.downsample_y, rel_tol=ROUNDING
    ):
        return by_size
    width, height = (min(side, math.ceil(whole / downsample)) for whole, side in zip(full, size, strict=True))
    return Level(width, height, downsample, downsample)


def _downsamples(full: tuple[int, int], size: tuple[int, int]) -> tuple[float, float]:
    """Scanners shrink by a whole factor and round the size, so a ratio of 4.0002 means 4.

    A size that no whole factor explains was stretched to fit, each axis by its own ratio.
    """
    ratio = max(full) / max(size)
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if all(abs(whole / factor - side) < 1 for whole, side in zip(full, size, strict=True)):
            return factor, factor
    return full[0] / size[0], full[1] / size[1]


# What a file says about its pixel size, and whether to believe it.


def objection(stated: Stated) -> str | None:
    """Why a stated pixel size can't be used, worded to follow the file's name. None if it can be."""
    if stated is None:
        return "does not record its pixel size"
    across, down = stated
    if not all(SMALLEST <= side <= LARGEST for side in stated):
        return (
            f"claims an absurd pixel size, {across:.4g} x {down:.4g} µm "
            f"(a microscope gives {SMALLEST:g} to {LARGEST:g})"
        )
    if not math.isclose(across, down, rel_tol=SQUARE_WITHIN):
        return f"has non-square pixels, {across:.4g} x {down:.4g} µm"
    return None


def from_properties(properties: Mapping[str, str]) -> Stated:
    """The pixel size in OpenSlide's properties, if they have one."""
    across, down = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
    return (float(across), float(down)) if across and down else None


def from_tiff(tiff: TiffFile, page: TiffPage) -> Stated:
    """The pixel size in a TIFF's OME-XML, description or resolution tags, in that order of preference."""
    if stated := _from_ome(tiff, page) or _from_description(page):
        return stated
    imagej_unit = (tiff.imagej_metadata or {}).get("unit", "")
    unit = MICRONS.get(imagej_unit) or TIFF_UNITS.get(RESUNIT(page.resolutionunit))
    if unit is None or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]


def _from_ome(tiff: TiffFile, page: TiffPage) -> Stated:
    if (pixels := pixels_element(tiff, page)) is None:
        return None
    across, down = (
        float(pixels.get(name, 0)) * MICRONS.get(pixels.get(f"{name}Unit", "µm"), 0)
        for name in ("PhysicalSizeX", "PhysicalSizeY")
    )
    return (across, down) if across and down else None


def _from_description(page: TiffPage) -> Stated:
    """Motic and other makers copy Aperio's `|MPP = 0.26` under their own name, so OpenSlide doesn't read it."""
    found = re.search(r"\|\s*MPP\s*=\s*(\d+(?:[.,]\d+)?)\s*(?:\||$)", page.description)
    sizes = re.findall(r"(?<!\d)\d+x\d+", page.description)
    # A converter may keep the description of an image that it has resized.
    if not found or (sizes and f"{page.imagewidth}x{page.imagelength}" not in sizes):
        return None
    mpp = float(found[1].replace(",", "."))
    return mpp, mpp


# What an OME-TIFF's XML says about one of its images.


def pixels_element(tiff: TiffFile, page: TiffPage) -> Element | None:
    """The `Pixels` element of the image that has this page's size. None if the file isn't an OME-TIFF."""
    if not tiff.is_ome:
        return None
    size = str(page.imagewidth), str(page.imagelength)
    images = ElementTree.fromstring(tiff.ome_metadata or "").iterfind(".//{*}Pixels")
    return next((pixels for pixels in images if (pixels.get("SizeX"), pixels.get("SizeY")) == size), None)


def rgb_order(pixels: Element | None, path: Path) -> list[int]:
    """Which of three channels are red, green and blue. Channels of anything else, such as DAPI, are refused."""
    channels = [] if pixels is None else pixels.findall("{*}Channel")
    given = [channel.get("Name", "") for channel in channels]
    names = [name.strip().lower() for name in given]
    if not any(channel.get(key) for channel in channels for key in FLUORESCENCE):
        for colours in (("red", "green", "blue"), ("r", "g", "b")):
            if sorted(names) == sorted(colours):
                return [names.index(colour) for colour in colours]
        # One name for all three, such as "TL Brightfield", is a colour camera's.
        if len(set(names)) == 1 or all(map(NUMBERED.fullmatch, names)):
            return [0, 1, 2]
    raise UserError(
        f"{path} has three channels ({listed([name or 'unnamed' for name in given])}) that are not the red, green "
        "and blue of a brightfield image. Export it as RGB."
    )
