"""A slide through a chain of models, as a stream of shapes and the maps that go with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from lobule.annotations.classes import label_key
from lobule.annotations.table import Kind, counted_ids, of_kind, shape_table
from lobule.annotations.writing import shape_frame
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.frame import Window
from lobule.inference.blocks import BlockWork, Decoded, ShapeFinisher
from lobule.inference.card import ModelCard
from lobule.inference.maps import Maps
from lobule.inference.predictor import Predictor
from lobule.inference.windows import (
    InferenceRegion,
    Progress,
    image_scores,
    margin_of,
    tile_scores,
    window_jobs,
)
from lobule.jobs.pool import Mapper, release_freed_memory
from lobule.tasks.base import CandidateDecoder, ImageTask, ObjectTask, PatchTask, ShapeTask
from lobule.tasks.decoding import Block, BlockDecoder, InOrder
from lobule.tasks.plan import TISSUE

OBJECTS_AT_ONCE, TILES_PER_BLOCK = 5000, 64
# The side of a block in its decoder's pixels. Twice this could take a gigabyte in each worker.
LARGEST_DECODED = 2048


def reads_annotations(cards: Sequence[ModelCard]) -> bool:
    """Whether a stage of this chain works on shapes that no earlier stage finds, and so needs the annotations."""
    found = set()
    for card in cards:
        if isinstance(card.task, ObjectTask) and card.task.label_kind not in found:
            return True
        if isinstance(card.task, ShapeTask) and not card.task.finds_tissue(card.plan):
            found.add(card.task.label_kind)
    return False


@dataclass
class Stream:
    """Shapes of one kind, and the stages of a chain that work on them.

    Attributes:
        kind: "areas", "points" or "tissue".
        finder: The stage that finds them, and `position` its place. None for the slide's own annotations.
    """

    kind: str
    finder: Predictor | None = None
    position: int = 0
    classifiers: list[Predictor] = field(default_factory=list)

    @property
    def classes(self) -> Sequence[str]:
        """The labels that they end with. Classifying points relabels them, but a duct that is graded stays a duct."""
        stages = [*filter(None, [self.finder]), *self.classifiers]
        names = stages[-1 if self.kind == "points" else 0].plan.class_map.names
        return [name for name in names if label_key(name) != TISSUE]


@dataclass
class Chain:
    """One slide's way through several models, its stages.

    A stage that finds shapes starts a stream of them. One that classifies points or grades areas works on the
    shapes of the first earlier stage that finds their kind, or else on the slide's own annotations.

    Attributes:
        map_paths: The maps wanted of the stage at a position.
        side: Of a block, if not the one that suits the device.
        mapper: Spreads the slide's blocks and patches over the workers.
        keeps_candidates: Whether `candidates` are wanted.
        columns: Filled with what the stages add to the slide's row of the manifest.
        errors: By position, the sum of each finder's `expected_errors` over the blocks.
        candidates: Set to the first detector's decoder, which has what it found below its threshold.
    """

    stages: Sequence[Predictor]
    region: InferenceRegion
    map_paths: Callable[[int], dict[str, Path]] = lambda _: {}
    uncertainty: bool = False
    progress: Progress = lambda _: None
    side: int | None = None
    mapper: Mapper = map
    keeps_candidates: bool = False
    columns: dict[str, object] = field(default_factory=dict)
    errors: dict[int, np.ndarray] = field(default_factory=dict)
    candidates: CandidateDecoder | None = None

    def __post_init__(self) -> None:
        self.streams: list[Stream] = []
        for position, stage in enumerate(self.stages):
            task = stage.task
            if isinstance(task, ShapeTask):
                self.streams.append(
                    Stream(TISSUE if task.finds_tissue(stage.plan) else task.label_kind, stage, position)
                )
            elif isinstance(task, ObjectTask):
                if all(stream.kind != task.label_kind for stream in self.streams):
                    self.streams.append(Stream(task.label_kind))
                next(each for each in self.streams if each.kind == task.label_kind).classifiers.append(stage)

    def batches(self) -> Iterator[pa.Table]:
        """The predicted shapes, `encoded` in batches, as the slide is worked through."""
        for stage in self.stages:
            self.columns |= stage.task.columns(stage.thresholds)
        for stream in self.streams:
            finish = ShapeFinisher(
                replace(self.region.case), stream.classifiers, not stream.finder, self.uncertainty
            )
            if not stream.finder:
                given = self._given(stream.classifiers[0])
                for start in range(0, len(given), OBJECTS_AT_ONCE):
                    yield finish(given.iloc[start : start + OBJECTS_AT_ONCE], self.mapper)
            elif stream.kind == TISSUE:
                found = list(self._found(stream.position, replace(self.region, skips_glass=False), finish))
                outlines = [
                    shape.geometry
                    for batch in found
                    for shape in shape_frame(batch).itertuples()
                    if label_key(str(shape.label)) == TISSUE
                ]
                self.region = replace(self.region, regions=np.array(outlines, object))
                yield from found
            else:
                yield from self._found(stream.position, self.region, finish)

    def shapes(self) -> Iterator[pd.DataFrame]:
        """The same batches as shape tables."""
        return map(shape_frame, self.batches())

    def all_shapes(self) -> pd.DataFrame:
        """Every predicted shape in one table, for an image that is small enough to hold them."""
        return pd.concat(list(self.shapes()) or [shape_table([], [], origin="predicted")], ignore_index=True)

    def classify_image(self, entry: Entry, scores: np.ndarray | None = None) -> Entry:
        """The row with the class that a stage gives the whole image. Call it after `batches`, which may find tissue.

        Args:
            scores: That stage's `image_scores`, if they are known already.
        """
        for stage in self.stages:
            if isinstance(stage.task, ImageTask):
                if scores is None:
                    (scores,) = image_scores(stage, [self.region], self.uncertainty, self.mapper)
                entry = stage.task.with_prediction(entry, scores, stage.plan, stage.thresholds)
                if self.uncertainty:
                    self.columns["uncertainty"] = f"{scores[-1]:.4g}"
        return replace(entry, extra={**entry.extra, **self.columns})

    def _found(self, position: int, region: InferenceRegion, finish: ShapeFinisher) -> Iterator[pa.Table]:
        """A stage's shapes, numbered in an order that the workers can't change."""
        numbered, prefix = 0, f"{position + 1}-" if len(self.stages) > 1 else ""
        for batch in self._batches_of(position, region, finish):
            if batch is not None:
                ids = pc.utf8_replace_slice(counted_ids(numbered + 1, len(batch)), 0, 0, prefix)
                numbered += len(batch)
                yield batch.set_column(batch.column_names.index("id"), "id", ids)

    def _batches_of(
        self, position: int, region: InferenceRegion, finish: ShapeFinisher
    ) -> Iterator[pa.Table | None]:
        stage, case = self.stages[position], region.case
        is_tiled, plan = isinstance(stage.task, PatchTask), stage.plan
        grid = case.extent.window(plan.scale.downsample(case.slide) * (plan.patch if is_tiled else 1))
        decoder = self._decoder(stage, grid)
        side = self.side or (
            TILES_PER_BLOCK if is_tiled else min(stage.sizes.block, LARGEST_DECODED // decoder.finer)
        )
        maps = Maps(self.map_paths(position), grid, plan.class_map.names, side)
        packers = {kind: writer.packer for kind, writer in maps.writers.items()}
        work = BlockWork(stage, self._decoder(stage, grid), packers, finish)

        def joined(last: bool) -> pa.Table | None:
            shapes = decoder.joined(last)
            if is_tiled and shapes is not None:
                # The last tiles reach past the image.
                clipped = shapely.intersection(
                    shapes["geometry"].to_numpy(), shapely.box(*case.extent.corners)
                )
                shapes = shapes.assign(geometry=clipped, tile_um=grid.downsample * (case.slide.mpp or np.nan))
            return finish(shapes, self.mapper)

        margin = 0 if is_tiled else margin_of(stage)
        places = [place for place in grid.blocks(side) if region.touches(place[2].padded(margin))]
        if case.slide.whole_slide and region.skips_glass:
            # Finding the tissue took up to 200 MB, which would otherwise add to the network's.
            release_freed_memory()
        if is_tiled:
            blocks = self._of_tiles(work, region, places)
        else:
            blocks = self.mapper(work.of_window, window_jobs(stage, region, grid, places))
        for decoded in blocks:
            self.progress(1 / len(places) / sum(bool(stream.finder) for stream in self.streams))
            if decoded:
                self.errors[position] = self.errors.get(position, np.zeros(2)) + decoded.errors
                decoder.join(decoded.rest)
                for kind, tiles in decoded.tiles.items():
                    maps.writers[kind].add_packed(tiles)
                yield from (decoded.shapes, joined(False))
        yield joined(True)
        maps.finish(case.slide.mpp)
        own = decoder.decoder if isinstance(decoder, InOrder) else decoder
        if self.keeps_candidates and self.candidates is None and isinstance(own, CandidateDecoder):
            self.candidates = own

    def _decoder(self, stage: Predictor, grid: Window) -> BlockDecoder:
        assert isinstance(stage.task, ShapeTask)
        made = stage.task.decoder(stage.plan, stage.thresholds, grid)
        decoder = made if isinstance(made, BlockDecoder) else InOrder(made)
        decoder.keeps_candidates = self.keeps_candidates
        return decoder

    def _of_tiles(
        self, work: BlockWork, region: InferenceRegion, places: list[tuple[int, int, Window]]
    ) -> Iterator[Decoded | None]:
        """A block of tiles is large, so the workers share its patches."""
        if region.regions is None and not region.wanted and not region.case.tissue.mask.any():
            raise UserError(
                f"No tissue was found on {region.case.entry.image}. If it is blank, leave it out."
            )
        for column, row, tiles in places:
            scores = tile_scores(work.stage, region, tiles, self.uncertainty, self.mapper)
            block = Block(column, row, (slice(0, tiles.height), slice(0, tiles.width)))
            yield None if scores is None else work.of_scores(block, scores)

    def _given(self, stage: Predictor) -> pd.DataFrame:
        case, kind, class_map = self.region.case, stage.task.label_kind, stage.plan.class_map
        if not case.entry.annotations:
            raise UserError(
                f"{stage.name} needs {kind} to work on. List them in the manifest's `annotations`, "
                "or chain it after a run that finds them: run=[A,B]."
            )
        shapes = of_kind(case.annotations.shapes, cast(Kind, kind))
        taken = [label for label in shapes["label"].unique() if class_map.could_be_a_class(label)]
        shapes = shapes[shapes["label"].isin(taken) & (shapes["label"].map(label_key) != TISSUE)]
        shapes = case.own(shapes)
        if self.region.regions is not None:
            spots = shapely.point_on_surface(shapes["geometry"].to_numpy())
            shapes = shapes[shapely.intersects(spots, shapely.union_all(self.region.regions))]
        # Their other columns are the truth's, and no part of a prediction.
        return shapes[["id", "label", "geometry", "origin", "file"]].assign(origin="predicted")
