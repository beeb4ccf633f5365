"""The back end that decodes tiles itself: TIFF, OME-TIFF, PNG and JPEG."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lobule.frame import Box
from lobule.slides import pixel_size
from lobule.slides.colour import check_showable, to_rgb
from lobule.slides.formats import ImageFile
from lobule.slides.picture import Picture
from lobule.slides.plane import Plane
from lobule.slides.source import Facts, Source, levels_of
from lobule.slides.tiff_file import pyramid, whole_tiff
from lobule.slides.tiff_plane import TiffPlane


class DirectSource(Source):
    def __init__(self, path: Path, planes: Sequence[Plane], facts: Facts) -> None:
        check_showable(planes[0], path)
        self._path, self._planes, self.facts = path, planes, facts

    def read(self, level: int, box: Box) -> np.ndarray:
        plane = self._planes[level]
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        for place, samples in plane.pieces(*box):
            rgb[place] = 255 if samples is None else to_rgb(samples, plane)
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
        pages = pyramid(tiff, file.path)
        planes, base = [TiffPlane(file, page) for page in pages], pages[0]
        facts = Facts(
            levels=levels_of([(plane.width, plane.height) for plane in planes]),
            bounds=Box(0, 0, base.imagewidth, base.imagelength),
            pixel_size=pixel_size.from_tiff(tiff, base),
            scanner=" ".join(str(base.tags.valueof(tag, "")) for tag in ("Make", "Model")).strip() or None,
            whole_slide=base.is_tiled or len(pages) > 1,
            properties={},
        )
    return DirectSource(file.path, planes, facts)
