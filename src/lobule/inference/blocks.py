"""What a worker does with one block of a slide: from its pixels to shapes and tiles that are ready to be written."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from lobule.annotations.writing import encoded
from lobule.cohort.cases import Case
from lobule.inference.maps import map_samples
from lobule.inference.predictor import Predictor
from lobule.inference.windows import WindowJob, patch_scores, reduced_window
from lobule.jobs.pool import Mapper
from lobule.slides.pyramids import PackedTile, TilePacker
from lobule.tasks.arrays import Array, to_numpy
from lobule.tasks.base import ObjectTask
from lobule.tasks.decoding import Block, BlockDecoder, InOrder


@dataclass(frozen=True)
class ShapeFinisher:
    """The last steps for a batch of shapes: classifying them, measuring them and encoding them for the writers.

    Attributes:
        case: One that has read nothing yet, and so is small to pickle.
        classifiers: The later stages of the chain that work on these shapes.
        are_given: Whether the shapes are the slide's annotations, rather than a model's.
    """

    case: Case
    classifiers: Sequence[Predictor]
    are_given: bool
    uncertainty: bool

    def __call__(self, shapes: pd.DataFrame | None, mapper: Mapper = map) -> pa.Table | None:
        if shapes is None or shapes.empty:
            return None
        slide, geometries = self.case.slide, shapes["geometry"].to_numpy()
        for number, stage in enumerate(self.classifiers):
            assert isinstance(stage.task, ObjectTask)
            centres = stage.task.centres(geometries, stage.plan, slide)
            scores = patch_scores(stage, self.case, centres.reshape(-1, 2), self.uncertainty, mapper)
            scores = scores.reshape(*centres.shape[:2], -1)
            shapes = stage.task.classified(shapes, scores, stage.plan, number > 0 or not self.are_given)
            if self.uncertainty:
                shapes = shapes.assign(uncertainty=scores[..., -1].mean(axis=1).round(4))
        if slide.mpp and (areas := shapely.area(shapes["geometry"].to_numpy())).any():
            shapes = shapes.assign(area_um2=(areas * slide.mpp**2).round(2))
        return encoded(shapes, slide)


class Decoded(NamedTuple):
    """One block's finished shapes, the rest for the decoder to join, each map's tiles and its `expected_errors`."""

    shapes: pa.Table | None
    rest: Any
    tiles: dict[str, list[PackedTile]]
    errors: tuple[float, float]


@dataclass(frozen=True)
class BlockWork:
    """The work on each block of one slide, for one stage that finds shapes. Any process can do it.

    Attributes:
        decoder: One that is never joined to, and so is small to pickle.
        packers: By kind of map.
    """

    stage: Predictor
    decoder: BlockDecoder
    packers: dict[str, TilePacker]
    finish: ShapeFinisher

    def of_window(self, job: WindowJob) -> Decoded | None:
        """Read a block, have a dense network score it, and decode it. None if it holds nothing to predict."""
        slide, reduce = self.finish.case.slide, partial(self._reduced, job.block)
        reduced = reduced_window(self.stage, slide, job, self.finish.uncertainty, reduce)
        return reduced and self._decoded(job.block, *reduced)

    def of_scores(self, block: Block, scores: np.ndarray) -> Decoded:
        """Decode a block's scores (channel, height, width)."""
        return self._decoded(block, *self._reduced(block, scores))

    def _reduced(self, block: Block, scores: Array) -> tuple[Any, dict[str, np.ndarray], tuple[float, float]]:
        """On the device: all that has to come back from it."""
        # A task with a plain decoder knows only NumPy.
        scores = to_numpy(scores) if isinstance(self.decoder, InOrder) else scores
        deviation, scores = scores[-1], scores[:-1] if self.finish.uncertainty else scores
        inner, reduced = (scores[:, *block.inner], deviation[block.inner]), self.decoder.reduce(scores)
        errors = self.decoder.expected_errors(block, scores[: len(self.stage.plan.class_map.names)], reduced)
        return reduced, {kind: map_samples(kind, self.stage, *inner) for kind in self.packers}, errors

    def _decoded(
        self, block: Block, reduced: Any, maps: dict[str, np.ndarray], errors: tuple[float, float]
    ) -> Decoded:
        shapes, rest = self.decoder.decode(block, reduced)
        tiles = {kind: self.packers[kind].packed(block.column, block.row, maps[kind]) for kind in maps}
        return Decoded(self.finish(shapes), rest, tiles, errors)
