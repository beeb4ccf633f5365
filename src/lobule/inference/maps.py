"""The maps that go beside a model's shapes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.cohort import probabilities
from lobule.frame import Window
from lobule.inference.windows import Block
from lobule.slides.map_writer import MapWriter

LABELS, UNCERTAINTY = "label_map", "uncertainty_map"
SUFFIXES = {
    LABELS: "labels.ome.tif",
    probabilities.COLUMN: "probabilities.tif",
    UNCERTAINTY: "uncertainty.ome.tif",
}
# Scores lie between 0 and 1, so their deviation is at most this.
LARGEST_DEVIATION = 0.5


@dataclass
class Maps:
    """`paths` is keyed by the kinds of map that are wanted, which are also their columns in a manifest."""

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
        meanings = {
            LABELS: [f"{index} = {name}" for index, name in enumerate(("background", *self.classes))],
            probabilities.COLUMN: list(self.classes),
            UNCERTAINTY: [f"standard deviation; 255 = {LARGEST_DEVIATION}"],
        }
        for kind, writer in self._writers.items():
            writer.finish(mpp, meanings[kind])
        if path := self.paths.get(probabilities.COLUMN):
            probabilities.write_header(path, self.grid, self.classes)
