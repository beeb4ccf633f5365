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

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.width, self.y + self.height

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
        return self.part(-margin, -margin, self.width + 2 * margin, self.height + 2 * margin)

    def blocks(self, side: int) -> Iterator[tuple[int, int, "Window"]]:
        """Cut into squares, row by row, clipped at the far edges. Yields (column, row, block) in pixels."""
        for row in range(0, self.height, side):
            for column in range(0, self.width, side):
                width, height = min(side, self.width - column), min(side, self.height - row)
                yield column, row, self.part(column, row, width, height)
