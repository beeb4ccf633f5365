"""The nine measures of de Bel et al. for one lobule. Everything here is in microns."""

import math
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from lobule.analyses.involution.tissues import EPITHELIUM, FAT, LUMEN, STROMA, VESSEL, Tissues


class Measures(NamedTuple):
    tdlu_area_um2: float
    acini_count: int
    epithelial_area_um2: float
    epithelium_to_stroma: float
    vessel_count: int
    vessel_area_um2: float
    fat_area_um2: float
    mean_acinus_area_um2: float
    large_lumen_count: int


MEASURES = list(Measures._fields)
TITLES = dict(
    zip(
        MEASURES,
        (
            "TDLU area",
            "Acini",
            "Epithelial area",
            "Epithelium to stroma",
            "Small vessels",
            "Small vessel area",
            "Fat area",
            "Mean acinus size",
            "Acini with a large lumen",
        ),
        strict=True,
    )
)
# What can't be told from a cohort in which nothing has this label.
NEEDS = {VESSEL: ["vessel_count", "vessel_area_um2"], FAT: ["fat_area_um2"], LUMEN: ["large_lumen_count"]}


def measure_lobule(
    tissues: Tissues, region: Geometry, body: Geometry, smallest_acinus: float, large_lumen: float
) -> Measures:
    """`region` may be a box. Fat and vessels count only in `body`, the lobule's own outline within it."""
    shapely.prepare([region, body])
    shown = tissues.showing(region)
    epithelium, lumen, stroma = (_areas_in(region, shown[name]) for name in (EPITHELIUM, LUMEN, STROMA))
    vessels = _areas_in(body, shown[VESSEL])
    walls = shapely.area(shown[EPITHELIUM])
    counted = (walls > smallest_acinus) & (epithelium > walls / 2)
    lumens = _lumen_areas(shown[EPITHELIUM], shown[LUMEN])[counted]
    return Measures(
        tdlu_area_um2=epithelium.sum() + lumen.sum() + stroma.sum(),
        acini_count=int(counted.sum()),
        epithelial_area_um2=epithelium.sum(),
        epithelium_to_stroma=epithelium.sum() / stroma.sum() if stroma.any() else math.nan,
        vessel_count=int((vessels > shapely.area(shown[VESSEL]) / 2).sum()),
        vessel_area_um2=vessels.sum(),
        fat_area_um2=_areas_in(body, shown[FAT]).sum(),
        mean_acinus_area_um2=(walls[counted] + lumens).mean() if counted.any() else math.nan,
        large_lumen_count=int((lumens > large_lumen).sum()),
    )


def _areas_in(region: Geometry, pieces: np.ndarray) -> np.ndarray:
    areas, crossing = shapely.area(pieces), ~shapely.covers(region, pieces)
    areas[crossing] = shapely.area(shapely.intersection(pieces[crossing], region))
    return areas


def _lumen_areas(walls: np.ndarray, lumens: np.ndarray) -> np.ndarray:
    """For each wall. Hulls rather than holes, since a thin wall is often segmented with a break in it."""
    hulls = shapely.convex_hull(walls)
    lumen, wall = shapely.STRtree(hulls).query(shapely.point_on_surface(lumens), "within")
    innermost_first = np.argsort(shapely.area(hulls)[wall], kind="stable")
    lumen, first = np.unique(lumen[innermost_first], return_index=True)
    return np.bincount(wall[innermost_first][first], shapely.area(lumens)[lumen], len(walls))
