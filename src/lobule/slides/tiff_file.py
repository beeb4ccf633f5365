"""Finding the image and its pyramid among a TIFF's pages, and seeing that all of it is there."""

import logging
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
from tifffile import TiffFile, TiffPage, TiffPages

from lobule.errors import UserError
from lobule.slides.formats import damaged, decoding

MOST_PAGES = 1000
DESCRIPTION_AND_PROFILE = (270, 34675)
PHOTOGRAPH = re.compile(r"^(label|macro)\b|<ImageType>(Label|Overview)", re.IGNORECASE | re.MULTILINE)

# What tifffile logs about a damaged file is raised here as one error, so keep it off the terminal.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@contextmanager
def whole_tiff(path: Path) -> Iterator[TiffFile]:
    """Open a TIFF, refusing it if a page or a tile lies past the end of the file."""
    with decoding(path), TiffFile(path, _multifile=False) as tiff:
        pages = [page.aspage() for page in islice(tiff.pages, MOST_PAGES + 1)]
        if len(pages) > MOST_PAGES:
            raise UserError(f"{path} has over {MOST_PAGES:,} pages. Export the one image that you need.")
        if not pages or _next_page(tiff):
            raise damaged(path, "a page lies past the end of the file")
        for page in pages + [child for parent in pages for child in _children(parent)]:
            ends = np.add(page.dataoffsets, page.databytecounts, dtype=float)
            if not len(ends) or ends.max() > tiff.filehandle.size:
                raise damaged(path, "its pixels run past the end of the file")
            if _metadata_end(tiff, page) > tiff.filehandle.size:
                raise damaged(path, "its metadata run past the end of the file")
        yield tiff


def pyramid(tiff: TiffFile, path: Path) -> list[TiffPage]:
    """The main image's levels, largest first. Never a label or macro photograph."""
    pages = [page.aspage() for page in tiff.pages]
    if tiff.is_ome:
        series = max(tiff.series, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)
        base, others = series.keyframe, []
        planes = math.prod(series.shape) // math.prod(base.shape)
    else:
        base, others = pages[0], pages[1:]
        planes = sum(page.shape == base.shape and not page.is_reduced for page in others) + 1
    if planes * base.imagedepth > 1:
        raise UserError(
            f"{path} is a stack of {planes * base.imagedepth} planes (channels, depths or times). "
            "Export one plane, as RGB if it is a stained section."
        )
    levels = [base]
    for page in sorted(_children(base) + others, key=lambda page: -page.imagewidth):
        if page.imagewidth < levels[-1].imagewidth and _is_level(page, base):
            levels.append(page)
    return levels


def _is_level(page: TiffPage, base: TiffPage) -> bool:
    alike = (page.dtype, page.samplesperpixel) == (base.dtype, base.samplesperpixel)
    # Both sides were rounded, so allow each a pixel.
    skew = abs(page.imagewidth * base.imagelength - page.imagelength * base.imagewidth)
    same_shape = skew <= base.imagewidth + base.imagelength
    stored_as_level = page.is_tiled or page.is_subifd
    return alike and same_shape and stored_as_level and not PHOTOGRAPH.search(page.description)


def _children(page: TiffPage) -> list[TiffPage]:
    if not page.subifds:
        return []
    children = [child.aspage() for child in islice(TiffPages(page), MOST_PAGES)]
    if len(children) < len(page.subifds):
        raise ValueError("a level lies past the end of the file")
    return children


def _next_page(tiff: TiffFile) -> int:
    """Where the last readable page says that the next one is: 0 in a complete file."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0]


def _metadata_end(tiff: TiffFile, page: TiffPage) -> int:
    """Where the description and ICC profile end. tifffile drops them quietly if they are cut short."""
    layout, stream = tiff.tiff, tiff.filehandle
    stream.seek(page.offset)
    (count,) = struct.unpack(layout.tagnoformat, stream.read(layout.tagnosize))
    tags = struct.iter_unpack(layout.tagheaderformat, stream.read(count * layout.tagsize))
    ends = (
        struct.unpack(layout.offsetformat, value)[0] + length
        for code, _, length, value in tags
        if code in DESCRIPTION_AND_PROFILE and length > layout.tagoffsetthreshold
    )
    return max(ends, default=0)
