"""Choosing a back end for a file: direct decoding where it gives OpenSlide's pixels, and OpenSlide otherwise."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import openslide
from tifffile import COMPRESSION, TiffFile

from lobule.errors import UserError
from lobule.frame import Box
from lobule.slides.formats import OPEN_FILES, ImageFile
from lobule.slides.openslide_source import OpenSlideSource
from lobule.slides.picture import Picture
from lobule.slides.plane import ChannelStack, Plane, check_showable, to_rgb, white_level
from lobule.slides.source import PixelSource, SlideFacts, from_tiff, levels_of, pixels_element, rgb_order
from lobule.slides.tiff import TiffPlane, pyramid, stack_refused, whole_tiff

# Not Aperio's YCbCr JPEG 2000, whose colour conversion OpenSlide rounds differently.
SAME_AS_OPENSLIDE = {COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.NONE, COMPRESSION.LZW}


def source_of(file: ImageFile) -> PixelSource:
    """The open back end for a file, from this process's cache if it is there."""
    return OPEN_FILES.get((file, "slide"), lambda: _open(file))


def _open(file: ImageFile) -> PixelSource:
    if file.kind not in ("tiff", None):
        return _open_picture(file)
    vendor = openslide.OpenSlide.detect_format(file.path)
    if file.kind == "tiff" and vendor in (None, "generic-tiff"):
        return _open_generic_tiff(file, vendor)
    if vendor is None:
        raise _unrecognised(file)
    if file.kind != "tiff" or vendor == "hamamatsu":  # NDPI only resembles TIFF: its offsets wrap at 4 GB.
        return OpenSlideSource(file)
    with whole_tiff(file.path) as tiff:
        reference = OpenSlideSource(file)
        if vendor != "aperio" or not _decodes_alike(tiff):
            return reference
    direct = _open_tiff(file)
    if direct.facts.levels != reference.facts.levels:
        return reference
    direct.facts = reference.facts
    return direct


def _open_generic_tiff(file: ImageFile, vendor: str | None) -> PixelSource:
    source = _open_tiff(file)
    if file.path.suffix.lower() in (".ndpi", ".scn", ".bif") and vendor is None:
        raise _unrecognised(file)  # Their first page may be the macro photograph.
    if vendor:
        # OpenSlide lacks some of our codecs. Such a file just has no properties.
        with suppress(openslide.OpenSlideError), openslide.OpenSlide(file.path) as handle:
            source.facts = source.facts._replace(properties=dict(handle.properties))
    return source


def _decodes_alike(tiff: TiffFile) -> bool:
    """Whether direct decoding of this Aperio file gives exactly OpenSlide's pixels."""
    levels = [page for page in (page.aspage() for page in tiff.pages) if page.is_tiled]
    one_focal_plane = len({page.shape for page in levels}) == len(levels) and levels[0].imagedepth == 1
    # Where an Aperio tile is missing, OpenSlide redraws the smaller levels from the larger.
    complete = all(all(page.databytecounts) for page in levels)
    return one_focal_plane and complete and all(page.compression in SAME_AS_OPENSLIDE for page in levels)


def _unrecognised(file: ImageFile) -> UserError:
    path = file.path
    if path.suffix.lower() == ".mrxs":
        return UserError(
            f"{path} is only a preview without its folder. Put {path.stem}/, with Slidedat.ini, beside it."
        )
    return UserError(
        f"{path} is not a slide or image that Lobule reads, or it is truncated or corrupt. "
        "Copy it again, or export it as a pyramidal TIFF, OME-TIFF, PNG or JPEG."
    )


# The direct back end.


class DirectSource(PixelSource):
    """The back end that decodes tiles itself: TIFF, OME-TIFF, PNG, JPEG and BMP."""

    def __init__(
        self, path: Path, planes: Sequence[Plane], facts: SlideFacts, stated_bits: int | None = None
    ) -> None:
        check_showable(planes[0], path)
        self._path, self._planes, self.facts = path, planes, facts
        # The smallest level shows most of the slide for the least decoding.
        self._white = white_level(planes[-1], path, stated_bits)

    def read(self, level: int, box: Box) -> np.ndarray:
        plane = self._planes[level]
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        for place, samples in plane.pieces(*box):
            rgb[place] = 255 if samples is None else to_rgb(samples, plane, self._white)
        return rgb

    def profile(self) -> bytes | None:
        return self._planes[0].profile

    def files(self) -> tuple[Path, ...]:
        return (self._path,)


def _open_picture(file: ImageFile) -> DirectSource:
    picture = Picture(file)
    size = picture.width, picture.height
    return DirectSource(
        file.path, [picture], SlideFacts(levels_of([size]), Box(0, 0, *size), None, None, False, {})
    )


def _open_tiff(file: ImageFile) -> DirectSource:
    with whole_tiff(file.path) as tiff:
        levels = pyramid(tiff, file.path)
        base, channels = levels[0].pages[0], len(levels[0].pages)
        pixels = pixels_element(tiff, base)
        planes: list[Plane]
        if channels == 1:
            planes = [TiffPlane(file, level.pages[0]) for level in levels]
        elif channels == 3:  # As raw2ometiff writes RGB by default.
            order = rgb_order(pixels, file.path)
            planes = [ChannelStack([TiffPlane(file, pages[n]) for n in order], "rgb") for pages, _ in levels]
        else:
            raise stack_refused(file.path, channels)
        if pixels is not None:
            stated_bits = int(pixels.get("SignificantBits", 0))
        else:
            stated_bits = int(np.max(base.tags.valueof("MaxSampleValue", 0))).bit_length()
        facts = SlideFacts(
            levels=levels_of(
                [(plane.width, plane.height) for plane in planes], [level.downsample for level in levels]
            ),
            bounds=Box(0, 0, base.imagewidth, base.imagelength),
            pixel_size=from_tiff(tiff, base),
            scanner=" ".join(str(base.tags.valueof(tag, "")) for tag in ("Make", "Model")).strip() or None,
            whole_slide=base.is_tiled or len(levels) > 1,
            properties={},
        )
    return DirectSource(file.path, planes, facts, stated_bits)
