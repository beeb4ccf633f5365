"""Choosing a back end: direct decoding where it gives OpenSlide's pixels, and OpenSlide otherwise."""

from contextlib import suppress

import openslide
from tifffile import COMPRESSION, TiffFile

from lobule.errors import UserError
from lobule.slides.cache import OPEN_FILES
from lobule.slides.direct_source import open_picture, open_tiff
from lobule.slides.formats import ImageFile
from lobule.slides.openslide_source import OpenSlideSource
from lobule.slides.source import Source
from lobule.slides.tiff_file import whole_tiff

# Not Aperio's YCbCr JPEG 2000, whose colour conversion OpenSlide rounds differently.
SAME_AS_OPENSLIDE = {COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.NONE, COMPRESSION.LZW}


def source_of(file: ImageFile) -> Source:
    return OPEN_FILES.get((file, "slide"), lambda: _open(file))


def _open(file: ImageFile) -> Source:
    if file.kind not in ("tiff", None):
        return open_picture(file)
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
    direct = open_tiff(file)
    if direct.facts.levels != reference.facts.levels:
        return reference
    direct.facts = reference.facts
    return direct


def _open_generic_tiff(file: ImageFile, vendor: str | None) -> Source:
    source = open_tiff(file)
    if file.path.suffix.lower() in (".ndpi", ".scn", ".bif") and vendor is None:
        raise _unrecognised(file)  # Their first page may be the macro photograph.
    if vendor:
        # OpenSlide lacks some of our codecs. Such a file just has no properties.
        with suppress(openslide.OpenSlideError), openslide.OpenSlide(file.path) as handle:
            source.facts = source.facts._replace(properties=dict(handle.properties))
    return source


def _decodes_alike(tiff: TiffFile) -> bool:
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
