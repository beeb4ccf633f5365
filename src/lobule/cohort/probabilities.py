"""A prediction's probability map: a tiled TIFF with a byte per class, listed in the manifest beside its shapes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.annotations.labels import label_key
from lobule.cohort.cases import Case
from lobule.errors import refuse_newer
from lobule.files import write_json
from lobule.frame import Window
from lobule.slides import Raster, open_raster

FORMAT_VERSION = 2
LEVELS = 256
COLUMN = "probabilities"


def write_header(path: Path, grid: Window, classes: Sequence[str]) -> None:
    write_json(
        path.with_suffix(".json"), {"version": FORMAT_VERSION, "classes": classes, "grid": grid._asdict()}
    )


@dataclass(frozen=True)
class ProbabilityMap:
    raster: Raster
    grid: Window
    channels: list[int]

    @classmethod
    def of(cls, prediction: Case, classes: Sequence[str]) -> "ProbabilityMap | None":
        path = prediction.entry.extra.get(COLUMN)
        if not path:
            return None
        header = json.loads(Path(path).with_suffix(".json").read_bytes())
        refuse_newer(path, header["version"], FORMAT_VERSION)
        stored = list(map(label_key, header["classes"]))
        if not set(map(label_key, classes)) <= set(stored):
            return None
        return cls(
            open_raster(path), Window(**header["grid"]), [stored.index(label_key(name)) for name in classes]
        )

    def sample(self, window: Window) -> np.ndarray:
        """(class, height, width): the stored level under the centre of each of the window's pixels."""
        grid = self.grid
        columns, rows = (
            ((start - origin + (np.arange(count) + 0.5) * window.downsample) / grid.downsample)
            .astype(int)
            .clip(0, limit - 1)
            for start, origin, count, limit in (
                (window.x, grid.x, window.width, grid.width),
                (window.y, grid.y, window.height, grid.height),
            )
        )
        stored = self.raster.read(columns[0], rows[0], columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1)
        return np.moveaxis(stored, 2, 0)[self.channels].take(rows - rows[0], 1).take(columns - columns[0], 2)
