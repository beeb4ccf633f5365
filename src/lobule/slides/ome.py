"""What an OME-TIFF's XML says about one of its images."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree
from tifffile import TiffFile, TiffPage

from lobule.errors import UserError, listed

FLUORESCENCE = ("Fluor", "EmissionWavelength", "ExcitationWavelength")
# Names that only number a channel, as converters make them up.
NUMBERED = re.compile(r"(c|ch|channel)?[\d\s:_-]*")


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
