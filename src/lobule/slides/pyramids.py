"""Writing images and maps as pyramids, and reading back the numbers that a map stores."""

import math
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
import xxhash

from lobule.errors import UserError
from lobule.files import atomic_write
from lobule.frame import Window
from lobule.slides.formats import OPEN_FILES, ImageFile, check_read_size, identify
from lobule.slides.picture import Picture
from lobule.slides.plane import ChannelStack, Plane
from lobule.slides.tiff import TiffPlane, pyramid, stack_refused, whole_tiff

CLASSIC_TIFF_BYTES = 2**31
SOFTWARE = "Lobule"

TILE, LEVEL_STEP, LARGEST_TOP = 256, 4, 1024

# For a tile's corner, where it starts in the spool, its length, and that of its shrunken copy, which follows it.
Tiles = dict[tuple[int, int], tuple[int, int, int]]


def write_pyramid(
    path: Path,
    rgb: np.ndarray,
    mpp: float | None,
    *,
    tile: int = 256,
    quality: int = 90,
    downsamples: Sequence[float] = (1, 4, 16),
) -> None:
    """Write uint8 RGB as a JPEG pyramid. The same input gives the same bytes."""
    with (
        atomic_write(Path(path)) as aside,
        tifffile.TiffWriter(aside, bigtiff=rgb.nbytes > CLASSIC_TIFF_BYTES) as writer,
    ):
        for downsample in sorted({1, *downsamples}):
            if downsample > min(rgb.shape[:2]):
                break
            writer.write(
                _shrunk(rgb, downsample),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": quality},
                subfiletype=int(downsample > 1),
                tile=(tile, tile),
                metadata=None,
                software=SOFTWARE,
                maxworkers=1,
                **_resolution_tags(mpp and mpp * downsample),
            )


def _shrunk(rgb: np.ndarray, downsample: float) -> np.ndarray:
    height, width = (int(side / downsample) for side in rgb.shape[:2])
    if downsample == int(downsample):  # As scanners do, drop the rows and columns that are left over.
        rgb = rgb[: height * int(downsample), : width * int(downsample)]
    return rgb if downsample == 1 else cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)


def _resolution_tags(mpp: float | None) -> dict[str, Any]:
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"} if mpp else {}


class PackedTile(NamedTuple):
    """One channel of a map's tile, compressed, and the same shrunk for the next level."""

    channel: int
    corner: tuple[int, int]
    full: bytes
    shrunk: bytes


class TilePacker(NamedTuple):
    """Compresses the blocks of a map for its `MapWriter`, in any process."""

    side: int
    smooth: bool

    def packed(self, column: int, row: int, samples: np.ndarray) -> list[PackedTile]:
        """The tiles that aren't blank in a uint8 block, whose corner is at (column, row) in the map's pixels."""
        samples, side, tiles = np.atleast_3d(samples), self.side, []
        method = cv2.INTER_AREA if self.smooth else cv2.INTER_NEAREST_EXACT
        for x, y, part in Window(0, 0, samples.shape[1], samples.shape[0]).blocks(side):
            for channel in range(samples.shape[2]):
                tile = np.zeros((side, side), np.uint8)
                tile[: part.height, : part.width] = samples[y : y + side, x : x + side, channel]
                if cv2.hasNonZero(tile):
                    shrunk = cv2.resize(tile, (side // LEVEL_STEP,) * 2, interpolation=method)
                    tiles.append(PackedTile(channel, (column + x, row + y), *map(_deflated, (tile, shrunk))))
        return tiles


def _deflated(samples: np.ndarray) -> bytes:
    return bytes(imagecodecs.deflate_encode(samples.tobytes(), level=1))


class MapWriter:
    """Writes a label or probability map as a pyramidal OME-TIFF, a block at a time.

    Compressed tiles wait on disk until `finish`, since a TIFF's levels follow one another. Each channel gets a page
    of its own: QuPath takes three or four channels in one page for RGB, and drops the fourth as alpha.

    Args:
        grid: The part of the slide that the map covers, and its scale.
        block: The side of the blocks that will be added. They start at multiples of it.
        smooth: Whether smaller levels average their pixels, as suits probabilities, or pick one, as suits labels.
    """

    def __init__(self, path: Path, grid: Window, channels: int, block: int, *, smooth: bool) -> None:
        self.path, self.grid, self.channels = path, grid, channels
        self.tile = math.gcd(block, TILE)
        self.packer = TilePacker(self.tile, smooth)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._spool = TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._tiles: list[Tiles] = [{} for _ in range(channels)]
        # The file's id comes from its content, so that the same map is the same bytes.
        self._hasher = xxhash.xxh3_128(repr(grid).encode())

    def add(self, column: int, row: int, samples: np.ndarray) -> None:
        """Add a uint8 block whose corner is at (column, row) in the map's pixels. What is never added is 0."""
        self.add_packed(self.packer.packed(column, row, samples))

    def add_packed(self, tiles: Sequence[PackedTile]) -> None:
        """Add a block that `packer` has compressed."""
        for tile in tiles:
            self._keep(self._tiles[tile.channel], tile)

    def finish(self, mpp: float | None, names: Sequence[str]) -> None:
        """Write the file. `mpp` is the slide's pixel size, and `names` say what the values or channels are."""
        levels = [(self._tiles, self.grid.width, self.grid.height)]
        while max(levels[-1][1:]) > LARGEST_TOP:
            channels, width, height = levels[-1]
            levels.append(
                (
                    list(map(self._reduced, channels)),
                    math.ceil(width / LEVEL_STEP),
                    math.ceil(height / LEVEL_STEP),
                )
            )
        metadata: dict[str, Any] = {
            "Description": ", ".join(names),
            "UUID": str(uuid.UUID(self._hasher.hexdigest())),
        }
        metadata["axes"] = "CYX" if self.channels > 1 else "YX"
        if len(names) == self.channels:
            metadata["Channel"] = {"Name": list(names)}
        if mpp:
            metadata |= dict.fromkeys(("PhysicalSizeX", "PhysicalSizeY"), mpp * self.grid.downsample)
        big = self._spool.seek(0, 2) > CLASSIC_TIFF_BYTES
        with (
            self._spool,
            atomic_write(self.path) as aside,
            tifffile.TiffWriter(aside, bigtiff=big, ome=True) as tiff,
        ):
            for number, (channels, width, height) in enumerate(levels):
                place: dict[str, Any] = (
                    {"subfiletype": 1} if number else {"subifds": len(levels) - 1, "metadata": metadata}
                )
                tiff.write(
                    self._encoded(channels, width, height),
                    shape=(self.channels, height, width) if self.channels > 1 else (height, width),
                    dtype=np.uint8,
                    tile=(self.tile, self.tile),
                    photometric="minisblack",
                    compression="zlib",
                    software=SOFTWARE,
                    **place,
                    **_resolution_tags(mpp and mpp * self.grid.downsample * LEVEL_STEP**number),
                )

    def _keep(self, tiles: Tiles, tile: PackedTile) -> None:
        self._hasher.update(tile.full)
        tiles[tile.corner] = (
            self._spool.seek(0, 2),
            self._spool.write(tile.full),
            self._spool.write(tile.shrunk),
        )

    def _stored(self, start: int, length: int) -> bytes:
        self._spool.seek(start)
        return self._spool.read(length)

    def _encoded(self, channels: list[Tiles], width: int, height: int) -> Iterator[bytes]:
        # Not every reader takes a tile of no bytes.
        blank = _deflated(np.zeros((self.tile, self.tile), np.uint8))
        for tiles in channels:
            for x, y, _ in Window(0, 0, width, height).blocks(self.tile):
                yield self._stored(*tiles[x, y][:2]) if (x, y) in tiles else blank

    def _reduced(self, tiles: Tiles) -> Tiles:
        side, span = self.tile, self.tile * LEVEL_STEP
        part = side // LEVEL_STEP
        reduced: Tiles = {}
        for left, top in sorted({(x - x % span, y - y % span) for x, y in tiles}):
            merged = np.zeros((side, side), np.uint8)
            for x, y, _ in Window(0, 0, side, side).blocks(part):
                if place := tiles.get((left + x * LEVEL_STEP, top + y * LEVEL_STEP)):
                    start, length, shrunk_length = place
                    shrunk = imagecodecs.deflate_decode(
                        self._stored(start + length, shrunk_length), out=part**2
                    )
                    merged[y : y + part, x : x + part] = np.frombuffer(shrunk, np.uint8).reshape(part, part)
            for tile in self.packer.packed(left // LEVEL_STEP, top // LEVEL_STEP, merged):
                self._keep(reduced, tile)
        return reduced


class Raster:
    """A label image or probability map, read as its stored numbers with no colour conversion.

    Like a `Slide`, it holds no open file. `palette` is uint8 RGB with a row per index, or None.
    """

    def __init__(self, file: ImageFile) -> None:
        self._file, self.path = file, file.path
        plane = self._plane()
        self.width, self.height, self.channels = plane.width, plane.height, plane.channels
        self.dtype, self.lossy = plane.dtype, plane.lossy
        self.palette = None if plane.palette is None else plane.palette[:, :3].copy()

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """A new (height, width, channels) array, zero outside the image and in missing tiles."""
        check_read_size(self.path, width, height)
        samples = np.zeros((height, width, self.channels), self.dtype)
        for place, piece in self._plane().pieces(x, y, width, height):
            if piece is not None:
                samples[place] = piece
        return samples

    def _plane(self) -> Plane:
        return OPEN_FILES.get((self._file, "raster"), lambda: _open_plane(self._file))


def open_raster(path: str | Path) -> Raster:
    """Open a PNG, JPEG, BMP or TIFF file to read its stored numbers."""
    return Raster(identify(path))


def _open_plane(file: ImageFile) -> Plane:
    if file.kind is None:
        raise UserError(
            f"{file.path} is not a PNG, JPEG, BMP or TIFF file. Save label images as PNG or TIFF."
        )
    if file.kind != "tiff":
        return Picture(file)
    with whole_tiff(file.path) as tiff:
        pages = pyramid(tiff, file.path)[0].pages
        if len(pages) == 1:
            return TiffPlane(file, pages[0])
        # In another tool's label image, the channels would be mistaken for colours.
        if pages[0].software != SOFTWARE:
            raise stack_refused(file.path, len(pages))
        return ChannelStack([TiffPlane(file, page) for page in pages], "channels")
