"""Finding the pyramid among a TIFF's pages, and decoding their tiles."""

import logging
import math
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile, TiffPage, TiffPages

from lobule.errors import UserError
from lobule.slides.formats import TILES, ImageFile, check_piece_size, damaged, decoding
from lobule.slides.picture import decode_jpeg
from lobule.slides.plane import Plane
from lobule.slides.source import fits_padded

MOST_PAGES = 1000
DESCRIPTION_AND_PROFILE = (270, 34675)
PHOTOGRAPH = re.compile(r"^(label|macro)\b|<ImageType>(Label|Overview)", re.IGNORECASE | re.MULTILINE)

# What tifffile logs about a damaged file is raised here as one error, so keep it off the terminal.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

MODELS: dict[int, str] = {
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.MINISBLACK: "grey",
    PHOTOMETRIC.MINISWHITE: "inverted",
    PHOTOMETRIC.PALETTE: "palette",
}
ALPHAS: dict[int, str] = {EXTRASAMPLE.ASSOCALPHA: "premultiplied", EXTRASAMPLE.UNASSALPHA: "straight"}
LOSSY = ("JPEG", "JP2000", "WEBP")
# Aperio's tiles are RGB, and only the TIFF says so. This Adobe segment tells the JPEG decoder.
UNTRANSFORMED = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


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


class TiffLevel(NamedTuple):
    """One level of a pyramid: a page, or a page per channel. `downsample` is given only if the level is padded."""

    pages: list[TiffPage]
    downsample: float | None


def pyramid(tiff: TiffFile, path: Path) -> list[TiffLevel]:
    """The main image's levels, largest first. Never a label or macro photograph."""
    pages = [page.aspage() for page in tiff.pages]
    if tiff.is_ome:
        series = max(tiff.series, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)
        channels, others = [series.keyframe], []
        planes = math.prod(series.shape) // math.prod(series.keyframe.shape)
        if series.axes == "CYX" and all(page is not None for page in series.pages):
            channels = [page.aspage() for page in series.pages if page is not None]
    else:
        channels, others = pages[:1], pages[1:]
        planes = sum(page.shape == pages[0].shape and not page.is_reduced for page in others) + 1
    if (planes := planes * channels[0].imagedepth) > len(channels):
        raise stack_refused(path, planes)
    pyramids = [_levels(base, _children(base) + others) for base in channels]
    return [
        TiffLevel([page for page, _ in level], level[0][1])
        for level in zip(*pyramids, strict=False)
        if len({page.shape for page, _ in level}) == 1
    ]


def stack_refused(path: Path, planes: int) -> UserError:
    """The error for a TIFF that holds more than one image of the same place."""
    return UserError(
        f"{path} is a stack of {planes} planes (channels, depths or times). "
        "Export one plane, as RGB if it is a stained section."
    )


def _levels(base: TiffPage, others: list[TiffPage]) -> list[tuple[TiffPage, float | None]]:
    smaller = sorted(
        (page for page in others if math.prod(page.shape) < math.prod(base.shape) and _is_level(page, base)),
        key=lambda page: -math.prod(page.shape),
    )
    levels: list[tuple[TiffPage, float | None]] = [(base, None)]
    for page, downsample in zip(smaller, _padded_downsamples(base, smaller), strict=True):
        if downsample or (page.imagewidth < levels[-1][0].imagewidth and _is_plain_reduction(page, base)):
            levels.append((page, downsample))
    return levels


def _padded_downsamples(base: TiffPage, levels: list[TiffPage]) -> Sequence[float | None]:
    """For levels that are padded to whole tiles: the scale by their resolution tags, or else by a steady factor."""
    full = base.imagewidth, base.imagelength
    sizes = [(page.imagewidth, page.imagelength) for page in levels]
    tiles = [(page.tilewidth, page.tilelength) for page in levels]
    if not (levels and np.all(tiles)) or np.mod(sizes, tiles).any():
        return [None] * len(levels)
    if all(page.resolution[0] > 0 for page in levels):
        stated = [base.resolution[0] / page.resolution[0] for page in levels]
        if min(stated) > 1 and all(map(partial(fits_padded, full), sizes, stated, tiles)):
            return stated
    # One level that fits a factor of 4 could be chance.
    for factor in (2.0, 4.0) if len(levels) > 1 else (2.0,):
        steady = factor ** np.arange(1, len(levels) + 1)
        if np.array_equal(np.ceil(np.floor(full / steady[:, None]) / tiles) * tiles, sizes):
            return steady.tolist()
    return [None] * len(levels)


def _is_level(page: TiffPage, base: TiffPage) -> bool:
    alike = (page.dtype, page.samplesperpixel) == (base.dtype, base.samplesperpixel)
    return alike and (page.is_tiled or page.is_subifd) and not PHOTOGRAPH.search(page.description)


def _is_plain_reduction(page: TiffPage, base: TiffPage) -> bool:
    """Whether a page's size gives its scale. One that may be padded is passed over, which costs only time."""
    whole_tiles = page.is_tiled and not (
        page.imagewidth % page.tilewidth or page.imagelength % page.tilelength
    )
    if whole_tiles and abs(base.imagewidth / round(base.imagewidth / page.imagewidth) - page.imagewidth) >= 1:
        return False
    # Both sides were rounded, so allow each a pixel.
    skew = abs(page.imagewidth * base.imagelength - page.imagelength * base.imagewidth)
    return skew <= base.imagewidth + base.imagelength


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


class TiffPlane(Plane):
    """One page of a TIFF, decoded a tile or strip at a time. No file stays open between reads."""

    def __init__(self, file: ImageFile, page: TiffPage) -> None:
        self._file, self._name = file, str(file.path)
        self._key = (self._name, file.version, page.offset)
        compression = getattr(page.compression, "name", str(page.compression))
        if page.compression not in TIFF.DECOMPRESSORS or page.dtype is None:
            raise UserError(
                f"{file.path} has {page.bitspersample}-bit samples with compression {compression}, "
                "which can't be decoded. Export it with JPEG, LZW or deflate compression."
            )
        self.width, self.height, self.channels = page.imagewidth, page.imagelength, page.samplesperpixel
        self.tile_width = page.tilewidth or self.width
        self.tile_height = page.tilelength or page.rowsperstrip
        check_piece_size(file.path, self.tile_width, self.tile_height)
        self.dtype = np.dtype(np.uint8 if page.dtype == bool else page.dtype)
        self.bits = page.bitspersample
        self.lossy = any(name in compression for name in LOSSY)
        self._describe_colour(page)

        self._across = math.ceil(self.width / self.tile_width)
        self._count = self._across * math.ceil(self.height / self.tile_height)
        self._layers = self.channels if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        self._offsets, self._lengths = np.array(page.dataoffsets), np.array(page.databytecounts)
        if not len(self._offsets) == len(self._lengths) >= self._count * self._layers:
            raise damaged(file.path, "its list of tiles is incomplete")
        self._decode_segment, self._tables = page.decode, page.jpegtables
        self._jpeg_start = self._start_of_jpeg(page)

    def tile(self, column: int, row: int, shared: bool) -> np.ndarray | None:
        index = row * self._across + column
        if not self._lengths[index]:
            return None
        if not shared:
            return self._decode(column, row, index)
        return TILES.get((self._key, index), lambda: self._decode(column, row, index))

    def _describe_colour(self, page: TiffPage) -> None:
        photometric = page.photometric
        if photometric == PHOTOMETRIC.YCBCR and self.lossy and page.planarconfig == PLANARCONFIG.CONTIG:
            photometric = PHOTOMETRIC.RGB  # The codec converts it.
        self.model = MODELS.get(photometric, getattr(photometric, "name", str(photometric)))
        self.alpha = ALPHAS.get(page.extrasamples[0]) if page.extrasamples else None
        self.profile = page.iccprofile
        self.palette = None
        if self.model == "palette" and page.colormap is not None:
            colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            self.palette = np.column_stack([colours, np.full(len(colours), 255)]).astype(np.uint8)

    def _start_of_jpeg(self, page: TiffPage) -> bytes | None:
        """What replaces a tile's first marker to make it a whole JPEG; None for other kinds of tile."""
        if (page.compression, self.bits, self._layers) != (COMPRESSION.JPEG, 8, 1):
            return None
        if self.channels not in (1, 3):
            return None
        colour = UNTRANSFORMED if page.photometric == PHOTOMETRIC.RGB else b""
        return b"\xff\xd8" + colour + (self._tables or b"")[2:-2]

    def _decode(self, column: int, row: int, index: int) -> np.ndarray:
        with decoding(self._file.path):
            layers = [self._segment(index + layer * self._count) for layer in range(self._layers)]
            samples = layers[0] if len(layers) == 1 else np.dstack(layers)
        height = min(self.tile_height, self.height - row * self.tile_height)
        width = min(self.tile_width, self.width - column * self.tile_width)
        if samples[:height, :width].shape != (height, width, self.channels):
            raise damaged(self._file.path, f"tile {index} has the wrong size")
        return samples

    def _segment(self, index: int) -> np.ndarray:
        length = self._lengths.item(index)
        with FileIO(self._name) as stream:
            stream.seek(self._offsets.item(index))
            data = stream.read(length)
        if len(data) < length:
            raise EOFError(f"tile {index} ends early")
        if self._jpeg_start:
            return decode_jpeg(self._jpeg_start + data[2:], self.channels)
        samples = self._decode_segment(data, index, jpegtables=self._tables)[0]
        assert samples is not None
        return samples[0].astype(self.dtype, copy=False)
