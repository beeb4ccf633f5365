"""What a back end provides: facts about a slide, and each level's own pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lobule.frame import Box
from lobule.slides.pixel_size import Stated

ROUNDING = 0.005


class Level(NamedTuple):
    width: int
    height: int
    downsample_x: float
    downsample_y: float


class Facts(NamedTuple):
    levels: tuple[Level, ...]
    bounds: Box
    pixel_size: Stated
    scanner: str | None
    whole_slide: bool
    properties: Mapping[str, str]


class Source(ABC):
    facts: Facts

    @abstractmethod
    def read(self, level: int, box: Box) -> np.ndarray:
        """A new RGB array for a box that is given in the level's own pixels and lies inside it."""

    @abstractmethod
    def profile(self) -> bytes | None:
        """The embedded ICC profile."""

    @abstractmethod
    def files(self) -> tuple[Path, ...]:
        """Every file that holds pixels."""


def levels_of(
    sizes: Sequence[tuple[int, int]], stated: Sequence[float | None] | None = None
) -> tuple[Level, ...]:
    """A pyramid's levels from their stored sizes, largest first.

    Some formats pad each level to whole tiles, so that sizes say little about scale. `stated` gives the
    downsamples that are known in another way.
    """
    stated = stated or [None] * len(sizes)
    return tuple(_level(sizes[0], size, downsample) for size, downsample in zip(sizes, stated, strict=True))


def fits_padded(full: Sequence[int], size: Sequence[int], downsample: float, tile: Sequence[int]) -> bool:
    """Whether a level of this size can be the full image, shrunk by `downsample` and padded by under a tile."""
    # The full image may be padded too, and the stated downsample rounded.
    return all(
        (whole - step) / downsample * (1 - ROUNDING) < side < whole / downsample * (1 + ROUNDING) + step
        for whole, side, step in zip(full, size, tile, strict=True)
    )


def _level(full: tuple[int, int], size: tuple[int, int], stated: float | None) -> Level:
    by_size = Level(*size, *_downsamples(full, size))
    if stated is None:
        return by_size
    # A ratio of two rounded pixel sizes is less exact than the whole factor or the sizes that it agrees with.
    nearest = min(by_size.downsample_x, round(stated), key=lambda exact: abs(exact - stated))
    downsample = nearest if math.isclose(nearest, stated, rel_tol=ROUNDING) else stated
    if downsample == by_size.downsample_x and math.isclose(
        downsample, by_size.downsample_y, rel_tol=ROUNDING
    ):
        return by_size
    width, height = (min(side, math.ceil(whole / downsample)) for whole, side in zip(full, size, strict=True))
    return Level(width, height, downsample, downsample)


def _downsamples(full: tuple[int, int], size: tuple[int, int]) -> tuple[float, float]:
    """Scanners shrink by a whole factor and round the size, so a ratio of 4.0002 means 4.

    A size that no whole factor explains was stretched to fit, each axis by its own ratio.
    """
    ratio = max(full) / max(size)
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if all(abs(whole / factor - side) < 1 for whole, side in zip(full, size, strict=True)):
            return factor, factor
    return full[0] / size[0], full[1] / size[1]
