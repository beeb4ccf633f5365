"""One row of a manifest, opened: its slide, annotations, tissue and any probability map."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import Annotations, ClassMap, LabelledAreas, read_annotations
from lobule.annotations.classes import label_key
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, refuse_newer
from lobule.files import digest, digest_files, write_json
from lobule.frame import Box, Window
from lobule.settings import Settings
from lobule.slides import Raster, Slide, Tissue, find_tissue, open_raster, open_slide

Built = TypeVar("Built")

FORMAT_VERSION = 2
LEVELS = 256
COLUMN = "probabilities"
NO_IMAGE = (
    "embeddings but no image, and this needs pixels. Give the slides in a column `image`, "
    "or use a model that learns from embeddings, such as model=abmil."
)


@dataclass(frozen=True)
class ReadOptions:
    """The settings that decide how a cohort's images and annotation files are read."""

    mpp: float | None = None
    icc: bool = False
    masks: str = "auto"
    unmarked: str | None = None
    check_copies: bool = True

    @classmethod
    def of(cls, settings: Settings) -> "ReadOptions":
        """Pick them out of a command's settings."""
        unmarked = settings.unmarked and settings.unmarked.value
        return cls(settings.mpp, settings.icc, settings.masks.value, unmarked, settings.check_copies)


@dataclass(frozen=True)
class Case:
    """One row of a manifest, opened. Its slide, annotations and tissue mask are each read when first needed."""

    entry: Entry
    reading: ReadOptions
    _built: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def slide(self) -> Slide:
        if not self.entry.has_image:
            raise UserError(f"Row {self.entry.row} of the manifest has {NO_IMAGE}")
        slide = open_slide(self.entry.image, self.entry.mpp, icc=self.reading.icc)
        # The cohort-wide `mpp` only fills gaps: scanners in one cohort differ.
        if slide.mpp is None and self.reading.mpp:
            return open_slide(self.entry.image, self.reading.mpp, icc=self.reading.icc)
        return slide

    @cached_property
    def annotations(self) -> Annotations:
        entry = self.entry
        if not entry.region:
            return read_annotations(entry.annotations, self.slide, masks=self.reading.masks)
        return _shared_annotations(
            entry.image,
            self.slide.mpp,
            entry.annotations,
            self.reading.masks,
            digest_files(entry.annotations),
        )

    @cached_property
    def extent(self) -> Box:
        """The part of the image that is this patient's."""
        region, bounds = self.entry.region, self.slide.bounds
        return region.within(bounds) if region else bounds

    @cached_property
    def tissue(self) -> Tissue:
        return find_tissue(self.slide, self.extent)

    def has_tissue(self, window: Window) -> bool:
        """Whether there is tissue in or next to the window. Always true of a plain image, which has little glass."""
        return not self.slide.whole_slide or bool(self.tissue_within(np.array([window.corners]))[0])

    def tissue_within(self, corners: np.ndarray) -> np.ndarray:
        """For each row of left, top, right and bottom, whether there is tissue in that box or next to it."""
        return self.tissue_shares(corners, margin=1) > 0

    def tissue_shares(self, corners: np.ndarray, margin: int = 0) -> np.ndarray:
        """The share of each such box that is tissue, by the mask's pixels that it touches and `margin` more."""
        grid = self.tissue.window
        cells = (corners - [grid.x, grid.y] * 2) // grid.downsample + np.repeat([-margin, margin + 1], 2)
        left, top, right, bottom = cells.clip(0, [grid.width, grid.height] * 2).astype(int).T
        sums = self._tissue_sums
        found = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return found / np.maximum(1, (right - left) * (bottom - top))

    @cached_property
    def _tissue_sums(self) -> np.ndarray:
        return cv2.integral(self.tissue.mask.view(np.uint8))

    def reaches(self, geometries: np.ndarray) -> np.ndarray:
        """Whether this row's part of the image holds any of each geometry."""
        return shapely.intersects(geometries, shapely.box(*self.extent.corners))

    def own(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """The shapes that belong to this row, going by a point inside each."""
        return shapes[self.reaches(shapely.point_on_surface(shapes["geometry"].to_numpy()))]

    def shapes_off_image(self) -> list[str]:
        """The ids of the shapes that lie wholly outside the image."""
        shapes, image = self.annotations.shapes, shapely.box(0, 0, self.slide.width, self.slide.height)
        return shapes["id"][~shapely.intersects(shapes["geometry"].to_numpy(), image)].tolist()

    def areas(self, class_map: ClassMap) -> LabelledAreas:
        """This row's ground truth for segmentation, under these classes."""
        unmarked = self.reading.unmarked
        return self.once(
            ("areas", class_map.to_json()),
            lambda: LabelledAreas(
                self.annotations, class_map, self.slide, region=self.extent, unmarked=unmarked
            ),
        )

    def once(self, key: Any, build: Callable[[], Built]) -> Built:
        """Call `build` the first time that `key` is asked for, and return the same result from then on.

        Predicting, scoring and drawing a slide all need its labels, which are slow to build.
        """
        if (name := digest(key)) not in self._built:
            self._built[name] = build()
        return self._built[name]


@lru_cache(8)
def _shared_annotations(
    image: Path, mpp: float | None, files: tuple[Path, ...], masks: str, _content: str
) -> Annotations:
    """The hundreds of cores on a tissue microarray usually share one file, which is parsed once."""
    return read_annotations(files, open_slide(image, mpp), masks=masks)


# A prediction's probability map: a tiled TIFF with a byte per class, listed in the manifest beside its shapes.


def write_header(path: Path, grid: Window, classes: Sequence[str]) -> None:
    """Write the JSON file beside a probability map that names its classes and places it on the slide."""
    write_json(
        path.with_suffix(".json"), {"version": FORMAT_VERSION, "classes": classes, "grid": grid._asdict()}
    )


@dataclass(frozen=True)
class ProbabilityMap:
    """A stored probability map: `LEVELS` steps from 0 to 1 for each class, over `grid`."""

    raster: Raster
    grid: Window
    channels: list[int]

    @classmethod
    def of(cls, prediction: Case, classes: Sequence[str]) -> "ProbabilityMap | None":
        """Open a predicted row's map for these classes. None if it has no map, or the map lacks one of them."""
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
