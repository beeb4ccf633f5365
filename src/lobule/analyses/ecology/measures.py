"""Measuring each H&E slide and each of its ducts: cutting the tissue into regions, and counting their cells."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from lobule.analyses.ecology import EcologySettings, Invasive, Partition
from lobule.analyses.ecology.colocalisation import (
    authors_code_score,
    distances_to_cells,
    distances_to_ducts,
    morisita_horn,
    morisita_index,
    proximity,
)
from lobule.analyses.ecology.habitat import (
    COUNTED,
    EPITHELIAL,
    FEW_CELLS,
    LYMPHOCYTE,
    STROMAL,
    Compartment,
    Habitat,
    divide_tissue,
    read_cells,
    read_outlines,
)
from lobule.analyses.slides import OpenCohort
from lobule.annotations.geometry import PolygonPainter
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.evaluation.metrics import ratio
from lobule.frame import Box, Window

FINEST_GRID_UM, LONGEST_GRID = 4.0, 800
Counts = tuple[np.ndarray, np.ndarray]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Partitions:
    """The three ways to cut a slide's in situ compartment into regions: by ducts, by squares, and seeded."""

    habitat: Habitat
    settings: EcologySettings

    @cached_property
    def of_cells(self) -> "Regions":
        """The regions that the compartment's cells lie in."""
        return Regions(self, self.habitat.in_situ.xy)

    @cached_property
    def of_grid(self) -> "Regions":
        """The regions that the points of `grid` lie in, for areas and maps."""
        return Regions(self, self.grid)

    @cached_property
    def window(self) -> Window:
        """A coarse grid over all the reviewed tissue."""
        bounds = shapely.total_bounds([self.habitat.in_situ.area, self.habitat.invasive.area])
        box = Box.around(tuple(bounds))
        return box.window(max(FINEST_GRID_UM / self.habitat.mpp, max(box.width, box.height) / LONGEST_GRID))

    @cached_property
    def mask(self) -> np.ndarray:
        """Which squares of `window` lie in the in situ compartment."""
        return PolygonPainter(np.array([self.habitat.in_situ.area])).paint(self.window) > 0

    @cached_property
    def grid(self) -> np.ndarray:
        """The centres of the grid's squares that lie in the in situ compartment."""
        return (np.argwhere(self.mask)[:, ::-1] + 0.5) * self.window.downsample + self.window[:2]

    @cached_property
    def seeds(self) -> np.ndarray:
        """Random points in the compartment, for the seeded partition."""
        squares = self.habitat.mm2(self.habitat.in_situ.area) / (self.settings.square_um / 1000) ** 2
        count = min(self.settings.seeds or max(round(squares), 2), len(self.grid))
        return np.random.default_rng(self.settings.seed).choice(self.grid, count, replace=False)


@dataclass(frozen=True)
class Regions:
    """Assigns the points `xy` to regions. Each way of dividing the tissue gives a region number per point."""

    partitions: Partitions
    xy: np.ndarray

    @cached_property
    def ducts(self) -> np.ndarray:
        """The Voronoi regions of the ducts' centroids."""
        return _nearest(self.partitions.habitat.centres, self.xy)

    @property
    def squares(self) -> np.ndarray:
        microns = self.xy * self.partitions.habitat.mpp
        column, row = (microns // self.partitions.settings.square_um).astype(np.int64).T
        return row * 2**31 + column

    @cached_property
    def seeded(self) -> np.ndarray:
        """The ducts' regions, subdivided by the Voronoi regions of random points."""
        seeds = self.partitions.seeds
        return self.ducts * len(seeds) + _nearest(seeds, self.xy)

    @property
    def headline(self) -> np.ndarray:
        """The partition that the settings choose."""
        return getattr(self, self.partitions.settings.headline_partition())


def region_counts(
    regions: np.ndarray, compartment: Compartment, immune_class: int
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of immune cells and of tumour cells in each region that holds either.

    Args:
        regions: The region of each cell of the compartment.
        compartment: The cells.
        immune_class: The class that counts as immune, such as LYMPHOCYTE.
    """
    immune = compartment.classes == immune_class
    either = immune | compartment.tumour
    found, region = np.unique(regions[either], return_inverse=True)
    immune_counts = np.bincount(region[immune[either]], minlength=len(found))
    return immune_counts, np.bincount(region, minlength=len(found)) - immune_counts


def _nearest(seeds: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return KDTree(seeds).query(xy)[1] if len(seeds) else np.zeros(len(xy), np.int64)


@dataclass(frozen=True)
class SlideMeasures:
    """One slide's row of slides.csv and rows of ducts.csv. `unscored` says why it has no score, if it has none."""

    row: dict[str, float]
    ducts: pd.DataFrame
    counts: Counts | None
    """Lymphocytes and in situ cells per region of the headline partition, if the slide has a score."""
    unscored: str | None


def partition_names(settings: EcologySettings) -> list[str]:
    """The partitions that can be scored with these settings."""
    return [name.value for name in Partition if settings.ducts or name != Partition.ducts]


def too_few_ducts(habitat: Habitat, settings: EcologySettings) -> str | None:
    """A reason to give the slide no score if it has too few ducts, and otherwise None."""
    found = len(habitat.centres)
    if settings.ducts and found < max(settings.min_ducts, 1):
        return f"{found} ducts have {settings.min_cells} epithelial cells or more; min_ducts is {settings.min_ducts}"
    return None


def _why_unscored(counts: Counts) -> str | None:
    immune, epithelial = counts
    if not immune.any() or not epithelial.any():
        return "no epithelial cells" if immune.any() else "no lymphocytes"
    return "all cells lie in one region, which would always score 1" if len(immune) < 2 else None


def colocalisation_score(counts: Counts) -> float:
    """The Morisita-Horn score, or NaN if it would be meaningless."""
    return math.nan if _why_unscored(counts) else float(morisita_horn(*counts))


def slide_proximity(partitions: Partitions, immune_class: int) -> float:
    """The proximity of one class of cells to a slide's ducts or, with ducts=false, to its epithelial cells."""
    habitat, cells = partitions.habitat, partitions.habitat.in_situ
    by_ducts = partitions.settings.ducts
    epithelium = habitat.counted_ducts if by_ducts else cells.xy[cells.tumour]
    distances = distances_to_ducts if by_ducts else distances_to_cells
    if not len(epithelium):
        return math.nan
    tissue = partitions.grid[np.argsort(partitions.grid[:, 0], kind="stable")]
    immune = cells.xy[cells.classes == immune_class]
    return proximity(*(distances(epithelium, xy, habitat.mpp) for xy in (immune, tissue)))


def measure_slide(partitions: Partitions) -> SlideMeasures:
    """Count a slide's cells and ducts, and score its colocalisation."""
    habitat, settings = partitions.habitat, partitions.settings
    in_situ, invasive, ducts = habitat.in_situ, habitat.invasive, _duct_rows(partitions)
    counts = {
        name: region_counts(getattr(partitions.of_cells, name), in_situ, LYMPHOCYTE)
        for name in partition_names(settings)
    }
    headline, few_ducts = counts[settings.headline_partition()], too_few_ducts(habitat, settings)
    unscored = few_ducts or _why_unscored(headline)
    lymphocytes, area = (in_situ.classes == LYMPHOCYTE).sum(), habitat.mm2(in_situ.area)
    has_dcis = in_situ.tumour.any() if settings.ducts else len(in_situ.classes) > 0
    outlined = ducts["area_mm2"][ducts["status"] != FEW_CELLS]
    row = {
        "proximity": math.nan if few_ducts else slide_proximity(partitions, LYMPHOCYTE),
        "colocalisation": math.nan if unscored else colocalisation_score(headline),
        "colocalisation_matched": math.nan,  # It needs the whole cohort's counts.
        "lymphocyte_share": (in_situ.classes == LYMPHOCYTE).mean() if has_dcis else math.nan,
        "lymphocytes": lymphocytes,
        "in_situ_cells": in_situ.tumour.sum(),
        "ducts": len(habitat.centres),
        "regions": len(headline[0]),
        "invasive_mm2": habitat.mm2(invasive.area),
        "analysed_mm2": area,
        "lymphocytes_per_mm2": ratio(lymphocytes, area) if has_dcis else math.nan,
        **{
            f"colocalisation_{name}": math.nan if few_ducts else colocalisation_score(each)
            for name, each in counts.items()
        },
        "colocalisation_corrected": math.nan if unscored else morisita_index(*headline),
        "colocalisation_authors_code": math.nan if unscored else authors_code_score(*headline),
        "stromal_cells": (in_situ.classes == STROMAL).sum(),
        "other_epithelial_cells": ((in_situ.classes == EPITHELIAL) & ~in_situ.tumour).sum(),
        "invasive_cells": invasive.tumour.sum(),
        "outlined_ducts": len(outlined),
        "outlined_ducts_mm2": outlined.sum(),
    }
    plain = {name: np.asarray(value).item() for name, value in row.items()}
    return SlideMeasures(plain, ducts, None if unscored else headline, unscored)


def _duct_rows(partitions: Partitions) -> pd.DataFrame:
    habitat = partitions.habitat
    ducts, cells = habitat.ducts, habitat.in_situ
    outlines = ducts["geometry"].to_numpy()
    x, y = shapely.get_coordinates(shapely.centroid(outlines)).T
    table = pd.DataFrame(
        {
            "duct_id": ducts["id"],
            "status": ducts["status"],
            "x": x,
            "y": y,
            "area_mm2": habitat.mm2(outlines),
            "epithelial_cells": ducts["epithelial"],
        }
    )
    counted, region = ducts.index[ducts["status"] == COUNTED], partitions.of_cells.ducts

    def tally(regions: np.ndarray) -> np.ndarray:
        return np.bincount(regions, minlength=len(counted))[: len(counted)]

    lymphocytes = tally(region[cells.classes == LYMPHOCYTE])
    area = tally(partitions.of_grid.ducts) * (partitions.window.downsample * habitat.mpp / 1000) ** 2
    regions = {
        "region_mm2": area,
        "region_in_situ_cells": pd.array(tally(region[cells.tumour])),
        "region_stromal_cells": pd.array(tally(region[cells.classes == STROMAL])),
        "region_lymphocytes": pd.array(lymphocytes),
        "lymphocyte_share": ratio(lymphocytes, tally(region)),
        "lymphocytes_per_mm2": ratio(lymphocytes, area),
    }
    return table.join(pd.DataFrame(regions, counted))


class _InvasionIsDrawn(Exception):
    """Raised at the first slide that has a drawn invasive region, while regions are being inferred."""


def measure_cohort(
    cohort: OpenCohort,
    settings: EcologySettings,
    classes: tuple[str, ...],
    function: Callable[[Case, Partitions], Result],
    outlined: Callable[[Case], Case] = lambda case: case,
) -> tuple[list[tuple[Entry, Result]], bool]:
    """Divide each slide's tissue and measure it. Return the results, and whether invasion was inferred.

    Invasive regions are either drawn on all slides or inferred on all. Inferring them only where nothing is drawn
    would treat pure DCIS differently from the slides that it is compared with. So the first drawn region restarts
    the cohort, which costs less than reading every file twice.

    Args:
        cohort: The slides.
        settings: The analysis's settings.
        classes: The labels of the cells to read.
        function: What to measure on each slide.
        outlined: Gives the slide whose outlines a slide uses. By default that is the slide itself.
    """

    def measured(case: Case, infer: bool) -> Result:
        mpp = case.slide.require_mpp()
        outlines = read_outlines(outlined(case), settings, mpp)
        if infer and settings.invasive == Invasive.auto and not outlines.invasive.is_empty:
            raise _InvasionIsDrawn
        habitat = divide_tissue(*read_cells(case, settings, classes), outlines, mpp, settings, infer)
        return function(case, Partitions(habitat, settings))

    if settings.invasive != Invasive.drawn:
        with suppress(_InvasionIsDrawn):
            return cohort.measure(lambda case: measured(case, True)), True
    return cohort.measure(lambda case: measured(case, False)), False
