"""Decoding a slide's scores in steps, so that the device and all the cores share the work."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lobule.annotations import shape_table
from lobule.tasks.arrays import Array, to_numpy
from lobule.tasks.base import Decoder

# Predicted coordinates are rounded as QuPath's exports are. More digits would double a GeoJSON file.
DECIMALS = 2
# A block's expected errors are judged from about this many pixels along each side.
SAMPLED_SIDE = 128


class Block(NamedTuple):
    """Where some scores lie. Their `inner` part has its corner at (column, row); the rest is its surroundings."""

    column: int
    row: int
    inner: tuple[slice, slice]


class BlockDecoder(ABC):
    """A `Decoder` whose blocks can be worked on side by side.

    `reduce` and `decode` are called on copies, in any order, and must change nothing. `join` and `joined` are
    called on one decoder, in the blocks' order, and should have little to do.

    Attributes:
        keeps_candidates: Whether anyone wants what a `CandidateDecoder` finds below its threshold.
        finer: How many times finer than the network's is the grid on which it works.
    """

    keeps_candidates, finer = True, 1
    _decoded: tuple[pd.DataFrame | None, ...] = ()

    @abstractmethod
    def reduce(self, scores: Array) -> Any:
        """On the network's device, cut scores (channel, height, width) down to what `decode` needs, in NumPy."""

    def expected_errors(self, block: Block, scores: Array, reduced: Any) -> tuple[float, float]:
        """How much the model itself expects to get wrong in a block, and how much it finds there, both in pixels.

        Args:
            scores: Only the classes' channels, on the device.
        """
        inner = scores[:, *block.inner]
        step = max(1, min(inner.shape[1:]) // SAMPLED_SIDE)
        sample = to_numpy(inner[:, ::step, ::step])
        found = sample.sum(axis=0)
        return float(np.minimum(found, 1 - sample.max(axis=0)).sum()) * step**2, float(found.sum()) * step**2

    @abstractmethod
    def decode(self, block: Block, reduced: Any) -> tuple[pd.DataFrame | None, Any]:
        """The shapes that no other block can change, if any, and the rest for `join`."""

    @abstractmethod
    def join(self, rest: Any) -> None:
        """Take in the rest of the next block."""

    @abstractmethod
    def joined(self, last: bool) -> pd.DataFrame | None:
        """Joined shapes that no later block can change, each given once; after the `last`, all that are left."""

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        """All the steps in turn, for scores (height, width, channel)."""
        shapes, rest = self.decode(Block(column, row, inner), self.reduce(np.moveaxis(scores, 2, 0)))
        self._decoded += (shapes,)
        self.join(rest)

    def take(self, last: bool) -> pd.DataFrame:
        """The shapes that `add` has settled since the last call."""
        found, self._decoded = [*self._decoded, self.joined(last)], ()
        tables = [shapes for shapes in found if shapes is not None]
        return pd.concat(tables or [shape_table([], [], origin="predicted")], ignore_index=True)


class InOrder(BlockDecoder):
    """Runs a plain `Decoder`, which is given every block's scores in turn."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def __getstate__(self) -> None:
        """A worker's copy needs no decoder, which may be large."""

    def reduce(self, scores: Array) -> np.ndarray:
        return to_numpy(scores)

    def decode(self, block: Block, reduced: np.ndarray) -> tuple[None, tuple[Block, np.ndarray]]:
        return None, (block, reduced)

    def join(self, rest: tuple[Block, np.ndarray]) -> None:
        block, scores = rest
        self.decoder.add(block.column, block.row, np.moveaxis(scores, 0, 2), block.inner)

    def joined(self, last: bool) -> pd.DataFrame:
        return self.decoder.take(last)
