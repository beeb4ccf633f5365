"""What a back end provides: facts about a slide, and each level's own pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lobule.frame import Box
from lobule.slides.pixel_size import Stated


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


def levels_of(sizes: Sequence[tuple[int, int]]) -> tuple[Level, ...]:
    return tuple(Level(*size, *_downsamples(sizes[0], size)) for size in sizes)


def _downsamples(full: tuple[int, int], size: tuple[int, int]) -> tuple[float, float]:
    """Scanners shrink by a whole factor and round the size, so a ratio of 4.0002 means 4.

    A size that no whole factor explains was stretched to fit, each axis by its own ratio.
    """
    ratio = max(full) / max(size)
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if all(abs(whole / factor - side) < 1 for whole, side in zip(full, size, strict=True)):
            return factor, factor
    return full[0] / size[0], full[1] / size[1]
