"""The one coordinate frame: level-0 pixels, x right, y down. Pixel (0, 0) covers [0, 1) x [0, 1)."""

import math
from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle in level-0 pixels."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def around(cls, corners: tuple[float, float, float, float]) -> "Box":
        """The smallest box of whole pixels that holds (left, top, right, bottom)."""
        x, y = math.floor(corners[0]), math.floor(corners[1])
        return cls(x, y, math.ceil(corners[2]) - x, math.ceil(corners[3]) - y)

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.width, self.y + self.height

    def within(self, other: "Box") -> "Box":
        """The part inside `other`, which may have no area."""
        x, y = max(self.x, other.x), max(self.y, other.y)
        right, bottom = min(self.corners[2], other.corners[2]), min(self.corners[3], other.corners[3])
        return Box(x, y, max(0, right - x), max(0, bottom - y))

    def window(self, downsample: float) -> "Window":
        """The smallest window that covers this box."""
        width, height = (math.ceil(side / downsample - 1e-9) for side in (self.width, self.height))
        return Window(self.x, self.y, width, height, downsample)


class Window(NamedTuple):
    """A grid of `width` by `height` pixels, each `downsample` level-0 pixels wide, from corner (x, y)."""

    x: float
    y: float
    width: int
    height: int
    downsample: float = 1.0

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.x, self.y, self.x + self.width * self.downsample, self.y + self.height * self.downsample

    def part(self, column: int, row: int, width: int, height: int) -> "Window":
        """A window on the same grid, placed in this one's pixels. It may reach outside."""
        step = self.downsample
        return Window(self.x + column * step, self.y + row * step, width, height, step)

    def padded(self, margin: int) -> "Window":
        """The window with `margin` more of its own pixels on every side."""
        return self.part(-margin, -margin, self.width + 2 * margin, self.height + 2 * margin)

    def surroundings(self, block: Box, margin: int) -> tuple["Window", tuple[slice, slice]]:
        """Widen a block of this window's pixels by `margin`, as far as the window allows.

        Returns the wider window, and the slices of its rows and columns that are the block.
        """
        wide = Box(block.x - margin, block.y - margin, block.width + 2 * margin, block.height + 2 * margin)
        wide = wide.within(Box(0, 0, self.width, self.height))
        left, top = block.x - wide.x, block.y - wide.y
        return self.part(*wide), (slice(top, top + block.height), slice(left, left + block.width))

    def blocks(self, side: int) -> Iterator[tuple[int, int, "Window"]]:
        """Cut into squares, row by row, clipped at the far edges. Yields (column, row, block) in pixels."""
        for row in range(0, self.height, side):
            for column in range(0, self.width, side):
                width, height = min(side, self.width - column), min(side, self.height - row)
                yield column, row, self.part(column, row, width, height)
