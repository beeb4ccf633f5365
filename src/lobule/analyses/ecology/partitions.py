"""The three ways to cut a compartment into regions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy.spatial import KDTree

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.ecology.habitat import Compartment, Habitat
from lobule.annotations.scanline import PolygonPainter
from lobule.frame import Box, Window

FINEST_GRID_UM, LONGEST_GRID = 4.0, 800


@dataclass(frozen=True)
class Partitions:
    habitat: Habitat
    settings: EcologySettings

    @cached_property
    def of_cells(self) -> "Regions":
        return Regions(self, self.habitat.in_situ.xy)

    @cached_property
    def of_grid(self) -> "Regions":
        return Regions(self, self.grid)

    @cached_property
    def window(self) -> Window:
        """A coarse grid over all the reviewed tissue."""
        bounds = shapely.total_bounds([self.habitat.in_situ.area, self.habitat.invasive.area])
        box = Box.around(tuple(bounds))
        return box.window(max(FINEST_GRID_UM / self.habitat.mpp, max(box.width, box.height) / LONGEST_GRID))

    @cached_property
    def mask(self) -> np.ndarray:
        return PolygonPainter(np.array([self.habitat.in_situ.area])).paint(self.window) > 0

    @cached_property
    def grid(self) -> np.ndarray:
        """The centres of the grid's squares that lie in the in situ compartment."""
        return (np.argwhere(self.mask)[:, ::-1] + 0.5) * self.window.downsample + self.window[:2]

    @cached_property
    def seeds(self) -> np.ndarray:
        squares = self.habitat.mm2(self.habitat.in_situ.area) / (self.settings.square_um / 1000) ** 2
        count = min(self.settings.seeds or max(round(squares), 2), len(self.grid))
        return np.random.default_rng(self.settings.seed).choice(self.grid, count, replace=False)


@dataclass(frozen=True)
class Regions:
    """The number of each position's region, under each partition."""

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
        return getattr(self, self.partitions.settings.headline_partition())


def region_counts(
    regions: np.ndarray, compartment: Compartment, immune_class: int
) -> tuple[np.ndarray, np.ndarray]:
    """Immune and epithelial cells in each region that holds either."""
    immune = compartment.classes == immune_class
    either = immune | compartment.tumour
    found, region = np.unique(regions[either], return_inverse=True)
    immune_counts = np.bincount(region[immune[either]], minlength=len(found))
    return immune_counts, np.bincount(region, minlength=len(found)) - immune_counts


def _nearest(seeds: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return KDTree(seeds).query(xy)[1] if len(seeds) else np.zeros(len(xy), np.int64)
