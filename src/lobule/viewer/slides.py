"""The slides that the viewer lists, and the layers that each has."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lobule.annotations import ClassMap, is_region, reading_order
from lobule.annotations.classes import label_key
from lobule.cohort.cases import COLUMN as PROBABILITIES
from lobule.cohort.cases import FORMAT_VERSION, Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, refuse_newer
from lobule.frame import Window
from lobule.inference.maps import LARGEST_DEVIATION, UNCERTAINTY
from lobule.palette import MISSED, Colour, colour_of
from lobule.slides import open_raster
from lobule.tables import read_table
from lobule.tasks.base import PixelTask, Scoring
from lobule.tasks.plan import NUCLEUS_UM
from lobule.viewer.layers import SMALLEST_DRAWN, Attention, Layer, PixelErrors, ShapeClass, Shapes, StoredMap

# Without a pixel size, a nucleus is drawn as it would be at 20x.
USUAL_MPP = 0.5
# With more true outlines than this, comparing them pixel by pixel is too slow for a whole slide at once.
MOST_COMPARED = 5000
NO_CLASS = (40, 40, 40)
SEALED = "This is a sealed test patient. Their predictions and errors are shown only with split=test."


class Row(NamedTuple):
    """A slide in the list: its row of the cohort, and whatever was predicted for it.

    Attributes:
        cells: Its cells in the list, by column.
        maps: Its probability and uncertainty maps, by their column in a manifest.
        withheld: Whether its patient is sealed, so that its predictions were left out.
    """

    entry: Entry
    cells: Mapping[str, str]
    predicted: Entry | None = None
    maps: Mapping[str, Path] = {}
    attention: Path | None = None
    withheld: bool = False


class Judge(NamedTuple):
    """The rules by which a run or an evaluation compared predictions with the truth."""

    task: PixelTask
    class_map: ClassMap
    scoring: Scoring


@dataclass
class Collection:
    """All that one `lobule view` shows. Without a `judge` there are no errors to show."""

    title: str
    rows: list[Row]
    reading: ReadOptions
    judge: Judge | None = None
    note: str = ""
    _positions: dict[str, int] = field(default_factory=dict, init=False)

    def colour(self, label: str) -> Colour:
        """A class has one colour on all slides and in all layers. A run's classes have those of its overlays."""
        class_map = self.judge.class_map if self.judge else ClassMap((), {})
        if not class_map.could_be_a_class(label):
            return NO_CLASS
        if index := class_map.index(label):
            return colour_of(index - 1)
        return colour_of(
            len(class_map.names) + self._positions.setdefault(label_key(label), len(self._positions))
        )


class SlideView:
    """A slide with its layers, which are read when first asked for, so that its pixels needn't wait for them."""

    def __init__(self, collection: Collection, row: Row) -> None:
        self.collection, self.row, self.case = collection, row, Case(row.entry, collection.reading)
        self.notes = [SEALED] if row.withheld else []
        self._layers: dict[str, Layer] | None = None
        self._lock = threading.Lock()

    def pixels(self, window: Window) -> np.ndarray:
        """The window in RGB. Whatever lies outside this row's part of the image is white, and is never read."""
        return self._within_extent(window, self.case.slide.read_window, 255)

    def overlay(self, layer: int, window: Window, hidden: set[int]) -> np.ndarray:
        """The window of one of `layers`, in RGBA."""
        picture = list(self.layers.values())[layer].draw(window, hidden)
        return self._within_extent(window, lambda part: picture[: part.height, : part.width], 0)

    def _within_extent(self, window: Window, read: Callable[[Window], np.ndarray], blank: int) -> np.ndarray:
        """Tiles start at the extent's corner, so they can reach past only its right and bottom edges."""
        room = np.subtract(self.case.extent.corners[2:], window[:2]) / window.downsample
        width, height = np.rint(room).clip(1, (window.width, window.height)).astype(int).tolist()
        margins = (0, window.height - height), (0, window.width - width), (0, 0)
        return np.pad(read(window.part(0, 0, width, height)), margins, constant_values=blank)

    @property
    def layers(self) -> dict[str, Layer]:
        """By name, from the bottom one up. A file that can't be read leaves a note, and spares the others."""
        with self._lock:
            if self._layers is None:
                predicted = replace(self.case, entry=self.row.predicted) if self.row.predicted else None
                self._layers = {}
                for found in (self._heatmaps(), self._own(), self._predicted(predicted)):
                    try:
                        self._layers.update(found)
                    except (UserError, OSError) as error:
                        self.notes.append(str(error))
            return self._layers

    @property
    def _cell(self) -> float:
        return NUCLEUS_UM / (self.case.slide.mpp or USUAL_MPP)

    def _own(self) -> Iterator[tuple[str, Layer]]:
        """The shapes that the cohort lists, which in a folder of predictions are those of a model."""
        if len(annotations := self.case.annotations):
            if not annotations.unreviewed_predictions:
                yield "Truth", self._shapes(self.case, hollow=True)
            else:
                yield "Earlier predictions" if self.row.predicted else "Predictions", self._shapes(self.case)

    def _predicted(self, predicted: Case | None) -> Iterator[tuple[str, Layer]]:
        if not (predicted and predicted.entry.annotations):
            return
        if len(predicted.annotations):
            yield "Predictions", self._shapes(predicted)
        else:
            self.notes.append("The model found nothing on this slide.")
        truth, judge = self.case, self.collection.judge
        if not (judge and truth.entry.annotations) or truth.annotations.unreviewed_predictions:
            return
        pixels = partial(judge.task.judged_pixels, truth, predicted, judge.class_map)
        if judged := judge.task.judged_shapes(truth, predicted, judge.class_map, judge.scoring):
            classes = [ShapeClass(*verdict, shapes, verdict == MISSED) for verdict, shapes in judged.items()]
            yield "Errors", Shapes(classes, self._cell)
        elif pixels(Window(0, 0, 1, 1)):
            is_crowded = len(truth.annotations) > MOST_COMPARED
            yield "Errors", PixelErrors(pixels, self._cell / SMALLEST_DRAWN if is_crowded else np.inf)

    def _shapes(self, case: Case, hollow: bool = False) -> Shapes:
        shapes = case.own(case.annotations.shapes) if case.entry.region else case.annotations.shapes
        geometries, rows = shapes["geometry"].to_numpy(), shapes.groupby("label").indices
        classes = [
            ShapeClass(
                label, self.collection.colour(label), geometries[rows[label]], hollow or is_region(label)
            )
            for label in sorted(map(str, rows), key=reading_order)
        ]
        return Shapes(classes, self._cell)

    def _heatmaps(self) -> Iterator[tuple[str, Layer]]:
        for column, path in self.row.maps.items():
            # In a chain, the column ends in the stage's number and model.
            stage = column.removeprefix(PROBABILITIES).removeprefix(UNCERTAINTY).replace("_", " ")
            if column.startswith(UNCERTAINTY):
                extent = self.case.extent
                grid = extent.window(extent.width / open_raster(path).width)
                yield f"Uncertainty{stage}", StoredMap(path, 0, grid, LARGEST_DEVIATION)
                continue
            header = json.loads(path.with_suffix(".json").read_bytes())
            refuse_newer(path, header["version"], FORMAT_VERSION)
            for channel, name in enumerate(header["classes"]):
                yield f"Probability{stage}: {name}", StoredMap(path, channel, Window(**header["grid"]), 1)
        if self.row.attention and "x" in (table := read_table(self.row.attention)).frame:
            # Only now, since it brings Matplotlib and scikit-learn, which would double the time to start.
            from lobule.report.attention import SPAN

            patches = pd.DataFrame({name: table.numbers(name) for name in ("x", "y", "size", "attention")})
            yield "Attention", Attention(patches.dropna(), SPAN)
