"""The three ways to cut a compartment into regions. Each gives the region's number for any position."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy.spatial import KDTree

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.ecology.habitat import Compartment, Habitat
from lobule.annotations.scanline import PolygonPainter
from lobule.frame import Box, Window

FINEST_GRID_UM, LONGEST_GRID = 4.0, 1200
Regions = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Partitions:
    habitat: Habitat
    settings: EcologySettings

    def ducts(self, xy: np.ndarray) -> np.ndarray:
        """The Voronoi regions of the ducts' centroids."""
        return _nearest(self.habitat.centres, xy)

    def squares(self, xy: np.ndarray) -> np.ndarray:
        column, row = (xy * self.habitat.mpp // self.settings.square_um).astype(np.int64).T
        return row * 2**31 + column

    def seeded(self, xy: np.ndarray) -> np.ndarray:
        """The ducts' regions, subdivided by the Voronoi regions of random points."""
        return self.ducts(xy) * len(self._seeds) + _nearest(self._seeds, xy)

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
    def _seeds(self) -> np.ndarray:
        squares = self.habitat.mm2(self.habitat.in_situ.area) / (self.settings.square_um / 1000) ** 2
        count = min(self.settings.seeds or max(round(squares), 2), len(self.grid))
        return np.random.default_rng(self.settings.seed).choice(self.grid, count, replace=False)


def region_counts(
    regions: Regions, compartment: Compartment, immune_class: int
) -> tuple[np.ndarray, np.ndarray]:
    """Immune and epithelial cells in each region that holds either."""
    immune = compartment.classes == immune_class
    either = immune | compartment.tumour
    found, region = np.unique(regions(compartment.xy[either]), return_inverse=True)
    immune_counts = np.bincount(region[immune[either]], minlength=len(found))
    return immune_counts, np.bincount(region, minlength=len(found)) - immune_counts


def _nearest(seeds: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return KDTree(seeds).query(xy)[1] if len(seeds) else np.zeros(len(xy), np.int64)
