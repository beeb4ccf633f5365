"""What a file says about its pixel size, and whether to believe it."""

import math
import re
from collections.abc import Mapping

from tifffile import RESUNIT, TiffFile, TiffPage

from lobule.slides import ome

Stated = tuple[float, float] | None  # microns across and down

# From 100x oil to a 1x overview. Printers' resolutions, up to 2,400 dpi, all lie above this.
SMALLEST, LARGEST = 0.05, 10.0
SQUARE_WITHIN = 0.01
MICRONS = {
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


def objection(stated: Stated) -> str | None:
    """Why this pixel size can't be used, to follow the file's name; None if it can."""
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
    across, down = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
    return (float(across), float(down)) if across and down else None


def from_tiff(tiff: TiffFile, page: TiffPage) -> Stated:
    if stated := _from_ome(tiff, page) or _from_description(page):
        return stated
    imagej_unit = (tiff.imagej_metadata or {}).get("unit", "")
    unit = MICRONS.get(imagej_unit) or TIFF_UNITS.get(RESUNIT(page.resolutionunit))
    if unit is None or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]


def _from_ome(tiff: TiffFile, page: TiffPage) -> Stated:
    if (pixels := ome.pixels_element(tiff, page)) is None:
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
