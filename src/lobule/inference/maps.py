"""The label, probability and uncertainty images that go beside a model's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.cohort import cases as probabilities
from lobule.frame import Window
from lobule.inference.predictor import Predictor
from lobule.slides.pyramids import MapWriter
from lobule.tasks.arrays import Array, library, to_bytes, to_numpy
from lobule.tasks.base import RegionTask

# The kinds of map, which are also their columns in a manifest.
LABELS, PROBABILITIES, UNCERTAINTY = "label_map", probabilities.COLUMN, "uncertainty_map"
SUFFIXES = {LABELS: "labels.ome.tif", PROBABILITIES: "probabilities.tif", UNCERTAINTY: "uncertainty.ome.tif"}
# Scores lie between 0 and 1, so their deviation is at most this.
LARGEST_DEVIATION = 0.5


def map_samples(kind: str, stage: Predictor, scores: Array, deviation: Array) -> np.ndarray:
    """The bytes that one kind of map stores, made on the device from scores (channel, height, width)."""
    scores, top = library(scores).moveaxis(scores, 0, 2), probabilities.LEVELS - 1
    if kind == LABELS:
        assert isinstance(stage.task, RegionTask)
        samples: Array = stage.task.label_map(scores, stage.plan, stage.thresholds)
    elif kind == UNCERTAINTY:
        samples = (deviation * (top / LARGEST_DEVIATION)).round().clip(max=top)
    else:
        samples = (scores[..., : len(stage.plan.class_map.names)] * top).round()
    return to_numpy(to_bytes(samples))


@dataclass
class Maps:
    """The writers of one model's maps.

    Attributes:
        paths: The files, by kind of map.
        side: Of the blocks that are added, in pixels of `grid`.
    """

    paths: dict[str, Path]
    grid: Window
    classes: Sequence[str]
    side: int

    def __post_init__(self) -> None:
        channels = {PROBABILITIES: len(self.classes)}
        self.writers = {
            kind: MapWriter(path, self.grid, channels.get(kind, 1), self.side, smooth=kind != LABELS)
            for kind, path in self.paths.items()
        }

    def finish(self, mpp: float | None) -> None:
        """Complete the files. `mpp` is the slide's level-0 pixel size."""
        meanings = {
            LABELS: [f"{index} = {name}" for index, name in enumerate(("background", *self.classes))],
            PROBABILITIES: list(self.classes),
            UNCERTAINTY: [f"standard deviation; 255 = {LARGEST_DEVIATION}"],
        }
        for kind, writer in self.writers.items():
            writer.finish(mpp, meanings[kind])
        if path := self.paths.get(PROBABILITIES):
            probabilities.write_header(path, self.grid, self.classes)
