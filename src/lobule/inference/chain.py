"""A slide through a chain of models, as a stream of shapes and the maps that go with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.classes import label_key
from lobule.annotations.table import Kind, of_kind
from lobule.cohort import cases as probabilities
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.frame import Window
from lobule.inference.card import ModelCard
from lobule.inference.predictor import Predictor
from lobule.inference.windows import (
    BLOCK,
    TILES_PER_BLOCK,
    Block,
    InferenceRegion,
    Progress,
    image_scores,
    patch_scores,
    pixel_blocks,
    tile_blocks,
)
from lobule.slides.pyramids import MapWriter
from lobule.tasks.base import CandidateDecoder, ImageTask, ObjectTask, PatchTask, RegionTask, ShapeTask
from lobule.tasks.plan import TISSUE

LABELS, UNCERTAINTY = "label_map", "uncertainty_map"
SUFFIXES = {
    LABELS: "labels.ome.tif",
    probabilities.COLUMN: "probabilities.tif",
    UNCERTAINTY: "uncertainty.ome.tif",
}
# Scores lie between 0 and 1, so their deviation is at most this.
LARGEST_DEVIATION = 0.5

OBJECTS_AT_ONCE = 5000


@dataclass
class Maps:
    """Writes the label, probability and uncertainty images that go beside one model's shapes.

    Attributes:
        paths: The files by kind of map, which is also their column in a manifest.
        side: Of the blocks that are added, in pixels of `grid`.
    """

    paths: dict[str, Path]
    grid: Window
    classes: tuple[str, ...]
    side: int

    def __post_init__(self) -> None:
        channels = {probabilities.COLUMN: len(self.classes)}
        self._writers = {
            kind: MapWriter(path, self.grid, channels.get(kind, 1), self.side, smooth=kind != LABELS)
            for kind, path in self.paths.items()
        }

    def add(self, block: Block, labels: np.ndarray | None) -> None:
        """Write a block to every map. `labels` are its class indices, if a label map is wanted."""
        scores, top = block.scores[block.inner], probabilities.LEVELS - 1
        for kind, writer in self._writers.items():
            if kind == LABELS:
                assert labels is not None
                samples = labels
            elif kind == UNCERTAINTY:
                samples = np.round(scores[..., -1] * (top / LARGEST_DEVIATION)).clip(max=top)
            else:
                samples = np.round(scores[..., : len(self.classes)] * top)
            writer.add(block.column, block.row, samples.astype(np.uint8, copy=False))

    def finish(self, mpp: float | None) -> None:
        """Complete the files. `mpp` is the slide's level-0 pixel size."""
        meanings = {
            LABELS: [f"{index} = {name}" for index, name in enumerate(("background", *self.classes))],
            probabilities.COLUMN: list(self.classes),
            UNCERTAINTY: [f"standard deviation; 255 = {LARGEST_DEVIATION}"],
        }
        for kind, writer in self._writers.items():
            writer.finish(mpp, meanings[kind])
        if path := self.paths.get(probabilities.COLUMN):
            probabilities.write_header(path, self.grid, self.classes)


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
class Chain:
    """One slide's way through several models, its stages.

    A stage that finds shapes adds to the stream of shapes. One that classifies points or grades areas works on the
    shapes of the first earlier stage that finds their kind, or else on the slide's own annotations.

    Attributes:
        map_paths: The maps wanted of the stage at a position.
        side: Of a block, if not the usual one.
        columns: Filled with what the stages add to the slide's row of the manifest.
        candidates: Set to the first detector's decoder, which has what it found below its threshold.
    """

    stages: Sequence[Predictor]
    region: InferenceRegion
    map_paths: Callable[[int], dict[str, Path]] = lambda _: {}
    uncertainty: bool = False
    progress: Progress = lambda _: None
    side: int | None = None
    columns: dict[str, object] = field(default_factory=dict)
    candidates: CandidateDecoder | None = None

    def shapes(self) -> Iterator[pd.DataFrame]:
        """The predicted shapes, in batches, as the slide is worked through."""
        streams: list[tuple[str, Iterator[pd.DataFrame]]] = []
        for position, stage in enumerate(self.stages):
            kind = stage.task.label_kind
            self.columns |= stage.task.columns(stage.thresholds)
            if isinstance(stage.task, ShapeTask) and stage.task.finds_tissue(stage.plan):
                found = list(self._found(position, replace(self.region, skips_glass=False)))
                tissue = pd.concat(found).loc[lambda shapes: shapes["label"].map(label_key) == TISSUE]
                self.region = replace(self.region, regions=tissue["geometry"].to_numpy())
                streams.append((TISSUE, iter(found)))
            elif isinstance(stage.task, ShapeTask):
                streams.append((kind, self._found(position, self.region)))
            elif isinstance(stage.task, ObjectTask):
                source = next((n for n, stream in enumerate(streams) if stream[0] == kind), None)
                if source is None:
                    streams.append((kind, self._classified(stage, self._given(stage), False)))
                else:
                    streams[source] = kind, self._classified(stage, streams[source][1], True)
        mpp = self.region.case.slide.mpp
        for batch in (batch for _, stream in streams for batch in stream if len(batch)):
            areas = shapely.area(batch["geometry"].to_numpy())
            yield batch.assign(area_um2=(areas * mpp**2).round(2)) if mpp and areas.any() else batch

    def classify_image(self, entry: Entry) -> Entry:
        """The row with the class that a stage gives the whole image. Call it after `shapes`, which may find tissue."""
        for stage in self.stages:
            if isinstance(stage.task, ImageTask):
                scores = image_scores(stage, self.region, self.uncertainty)
                entry = stage.task.with_prediction(entry, scores, stage.plan, stage.thresholds)
                if self.uncertainty:
                    self.columns["uncertainty"] = f"{scores[-1]:.4g}"
        return replace(entry, extra={**entry.extra, **self.columns})

    def _found(self, position: int, region: InferenceRegion) -> Iterator[pd.DataFrame]:
        stage, slide = self.stages[position], region.case.slide
        assert isinstance(stage.task, ShapeTask)
        tiled, plan = isinstance(stage.task, PatchTask), stage.plan
        grid = region.case.extent.window(plan.scale.downsample(slide) * (plan.patch if tiled else 1))
        side = self.side or (TILES_PER_BLOCK if tiled else BLOCK)
        decoder = stage.task.decoder(plan, stage.thresholds, grid)
        maps = Maps(self.map_paths(position), grid, plan.class_map.names, side)
        numbered = 0

        def take(last: bool) -> pd.DataFrame:
            nonlocal numbered
            shapes, prefix = decoder.take(last), f"{position + 1}-" if len(self.stages) > 1 else ""
            if shapes.empty:
                return shapes
            ids = [f"{prefix}{number}" for number in range(numbered + 1, numbered + len(shapes) + 1)]
            numbered += len(shapes)
            shapes = shapes.assign(id=pd.array(ids, "str"))
            if not tiled:
                return shapes
            # The last tiles reach past the image.
            clipped = shapely.intersection(
                shapes["geometry"].to_numpy(), shapely.box(*region.case.extent.corners)
            )
            return shapes.assign(geometry=clipped, tile_um=grid.downsample * (slide.mpp or np.nan))

        def progress(share: float) -> None:
            self.progress(share / sum(isinstance(each.task, ShapeTask) for each in self.stages))

        blocks = tile_blocks if tiled else pixel_blocks
        for block in blocks(stage, region, grid, side, self.uncertainty, progress):
            scores = block.scores[..., :-1] if self.uncertainty else block.scores
            decoder.add(block.column, block.row, scores, block.inner)
            labels = None
            if LABELS in maps.paths and isinstance(stage.task, RegionTask):
                labels = stage.task.label_map(scores[block.inner], plan, stage.thresholds)
            maps.add(block, labels)
            yield take(False)
        yield take(True)
        maps.finish(slide.mpp)
        if self.candidates is None and isinstance(decoder, CandidateDecoder):
            self.candidates = decoder

    def _given(self, stage: Predictor) -> Iterator[pd.DataFrame]:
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
        yield shapes[["id", "label", "geometry", "origin", "file"]].assign(origin="predicted")

    def _classified(
        self, stage: Predictor, stream: Iterator[pd.DataFrame], chained: bool
    ) -> Iterator[pd.DataFrame]:
        assert isinstance(stage.task, ObjectTask)
        case = self.region.case
        for batch in stream:
            for start in range(0, len(batch), OBJECTS_AT_ONCE):
                shapes = batch.iloc[start : start + OBJECTS_AT_ONCE]
                centres = stage.task.centres(shapes["geometry"].to_numpy(), stage.plan, case.slide)
                scores = patch_scores(stage, case, centres.reshape(-1, 2), self.uncertainty)
                scores = scores.reshape(*centres.shape[:2], -1)
                shapes = stage.task.classified(shapes, scores, stage.plan, chained)
                if self.uncertainty:
                    shapes = shapes.assign(uncertainty=scores[..., -1].mean(axis=1).round(4))
                yield shapes
