"""Label and probability maps as pyramidal OME-TIFF, written a block at a time."""

import math
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
import xxhash

from lobule.files import written_aside
from lobule.frame import Window
from lobule.slides.writing import CLASSIC_TIFF_BYTES, SOFTWARE, resolution_tags

TILE, LEVEL_STEP, LARGEST_TOP = 256, 4, 1024

# For a tile's corner, where it starts in the spool and its length.
Tiles = dict[tuple[int, int], tuple[int, int]]


class MapWriter:
    """Compressed tiles wait on disk until `finish`, since a TIFF's levels follow one another.

    Blocks are uint8, and start at multiples of `block`. What is never added is 0. Each channel gets a page of
    its own: QuPath takes three or four channels in one page for RGB, and drops the fourth as alpha.
    """

    def __init__(self, path: Path, grid: Window, channels: int, block: int, *, smooth: bool) -> None:
        self.path, self.grid, self.channels, self.smooth = path, grid, channels, smooth
        self.tile = math.gcd(block, TILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._spool = TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._tiles: list[Tiles] = [{} for _ in range(channels)]
        # The file's id comes from its content, so that the same map is the same bytes.
        self._hasher = xxhash.xxh3_128(repr(grid).encode())

    def add(self, column: int, row: int, samples: np.ndarray) -> None:
        samples, side = np.atleast_3d(samples), self.tile
        for x, y, _ in Window(0, 0, samples.shape[1], samples.shape[0]).blocks(side):
            for channel, tiles in enumerate(self._tiles):
                self._keep(tiles, (column + x, row + y), samples[y : y + side, x : x + side, channel])

    def finish(self, mpp: float | None, names: Sequence[str]) -> None:
        """`mpp` is the slide's, and `names` say what the values or channels are."""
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
            written_aside(self.path) as aside,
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
                    **resolution_tags(mpp and mpp * self.grid.downsample * LEVEL_STEP**number),
                )

    def _keep(self, tiles: Tiles, corner: tuple[int, int], samples: np.ndarray) -> None:
        if samples.any():
            packed = self._packed(samples)
            self._hasher.update(packed)
            tiles[corner] = self._spool.seek(0, 2), self._spool.write(packed)

    def _packed(self, samples: np.ndarray) -> bytes:
        tile = np.zeros((self.tile, self.tile), np.uint8)
        tile[: samples.shape[0], : samples.shape[1]] = samples
        return bytes(imagecodecs.deflate_encode(tile.tobytes(), level=1))

    def _stored(self, start: int, length: int) -> bytes:
        self._spool.seek(start)
        return self._spool.read(length)

    def _encoded(self, channels: list[Tiles], width: int, height: int) -> Iterator[bytes]:
        # Not every reader takes a tile of no bytes.
        blank = self._packed(np.zeros((1, 1), np.uint8))
        for tiles in channels:
            for x, y, _ in Window(0, 0, width, height).blocks(self.tile):
                yield self._stored(*tiles[x, y]) if (x, y) in tiles else blank

    def _reduced(self, tiles: Tiles) -> Tiles:
        side, span = self.tile, self.tile * LEVEL_STEP
        part = side // LEVEL_STEP
        reduced: Tiles = {}
        for left, top in sorted({(x - x % span, y - y % span) for x, y in tiles}):
            merged = np.zeros((side, side), np.uint8)
            for x, y, _ in Window(0, 0, side, side).blocks(part):
                if place := tiles.get((left + x * LEVEL_STEP, top + y * LEVEL_STEP)):
                    raw = np.frombuffer(imagecodecs.deflate_decode(self._stored(*place)), np.uint8)
                    method = cv2.INTER_AREA if self.smooth else cv2.INTER_NEAREST_EXACT
                    small = cv2.resize(raw.reshape(side, side), (part, part), interpolation=method)
                    merged[y : y + part, x : x + part] = small
            self._keep(reduced, (left // LEVEL_STEP, top // LEVEL_STEP), merged)
        return reduced
