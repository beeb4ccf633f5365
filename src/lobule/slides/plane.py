"""A grid of stored samples, cut into tiles. Strips are wide tiles, and a PNG is a single one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

Place = tuple[slice, slice]


class Plane(ABC):
    width: int
    height: int
    tile_width: int
    tile_height: int
    channels: int
    dtype: np.dtype
    bits: int
    lossy: bool
    model: str  # "rgb", "grey", "inverted", "palette", or the name of one that isn't shown as colour
    alpha: str | None  # "straight" or "premultiplied", in the channel after the colours
    palette: np.ndarray | None  # uint8 RGBA, a row per index
    profile: bytes | None

    @abstractmethod
    def tile(self, column: int, row: int, shared: bool) -> np.ndarray | None:
        """Samples as (height, width, channels), not to be modified; None if the tile is missing.

        `shared` says that this read uses only part of the tile, so a neighbour may want the rest.
        """

    def pieces(self, x: int, y: int, width: int, height: int) -> Iterator[tuple[Place, np.ndarray | None]]:
        """Yield each tile's share of a rectangle, and its place there. Nothing outside the plane."""
        columns = list(spans(x, width, self.tile_width, self.width))
        for row, down, tile_rows in spans(y, height, self.tile_height, self.height):
            for column, across, tile_columns in columns:
                used = (down.stop - down.start) * (across.stop - across.start)
                tile = self.tile(column, row, shared=used < self.tile_width * self.tile_height)
                yield (down, across), None if tile is None else tile[tile_rows, tile_columns]


class ChannelStack(Plane):
    """Planes of one channel each, read as one. `model` says what they make together."""

    def __init__(self, planes: Sequence[Plane], model: str) -> None:
        self._planes, first = planes, planes[0]
        self.width, self.height, self.channels = first.width, first.height, len(planes)
        self.tile_width, self.tile_height = first.tile_width, first.tile_height
        self.dtype, self.bits, self.lossy, self.profile = first.dtype, first.bits, first.lossy, first.profile
        self.model, self.alpha, self.palette = model, None, None

    def tile(self, column: int, row: int, shared: bool) -> np.ndarray | None:
        tiles = [plane.tile(column, row, shared) for plane in self._planes]
        present = next((tile for tile in tiles if tile is not None), None)
        if present is None:
            return None
        return np.dstack([np.zeros_like(present) if tile is None else tile for tile in tiles])


def spans(start: int, length: int, tile: int, limit: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each tile's number, its overlap within the request, and within the tile."""
    position, end = max(start, 0), min(start + length, limit)
    while position < end:
        number, inset = divmod(position, tile)
        count = min(tile - inset, end - position)
        yield number, slice(position - start, position - start + count), slice(inset, inset + count)
        position += count
