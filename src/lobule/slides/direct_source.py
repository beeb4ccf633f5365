"""The back end that decodes tiles itself: TIFF, OME-TIFF, PNG, JPEG and BMP."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lobule.frame import Box
from lobule.slides import ome, pixel_size
from lobule.slides.colour import check_showable, to_rgb, white_level
from lobule.slides.formats import ImageFile
from lobule.slides.picture import Picture
from lobule.slides.plane import ChannelStack, Plane
from lobule.slides.source import Facts, Source, levels_of
from lobule.slides.tiff_file import pyramid, stack_refused, whole_tiff
from lobule.slides.tiff_plane import TiffPlane


class DirectSource(Source):
    def __init__(
        self, path: Path, planes: Sequence[Plane], facts: Facts, stated_bits: int | None = None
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


def open_picture(file: ImageFile) -> DirectSource:
    picture = Picture(file)
    size = picture.width, picture.height
    return DirectSource(
        file.path, [picture], Facts(levels_of([size]), Box(0, 0, *size), None, None, False, {})
    )


def open_tiff(file: ImageFile) -> DirectSource:
    with whole_tiff(file.path) as tiff:
        levels = pyramid(tiff, file.path)
        base, channels = levels[0].pages[0], len(levels[0].pages)
        pixels = ome.pixels_element(tiff, base)
        planes: list[Plane]
        if channels == 1:
            planes = [TiffPlane(file, level.pages[0]) for level in levels]
        elif channels == 3:  # As raw2ometiff writes RGB by default.
            order = ome.rgb_order(pixels, file.path)
            planes = [ChannelStack([TiffPlane(file, pages[n]) for n in order], "rgb") for pages, _ in levels]
        else:
            raise stack_refused(file.path, channels)
        if pixels is not None:
            stated_bits = int(pixels.get("SignificantBits", 0))
        else:
            stated_bits = int(np.max(base.tags.valueof("MaxSampleValue", 0))).bit_length()
        facts = Facts(
            levels=levels_of(
                [(plane.width, plane.height) for plane in planes], [level.downsample for level in levels]
            ),
            bounds=Box(0, 0, base.imagewidth, base.imagelength),
            pixel_size=pixel_size.from_tiff(tiff, base),
            scanner=" ".join(str(base.tags.valueof(tag, "")) for tag in ("Make", "Model")).strip() or None,
            whole_slide=base.is_tiled or len(levels) > 1,
            properties={},
        )
    return DirectSource(file.path, planes, facts, stated_bits)
