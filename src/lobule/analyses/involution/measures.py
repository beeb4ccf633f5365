"""The nine measures of de Bel et al., and the tissue classes and lobule outlines that they are taken from.

Everything here is in microns.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.geometry import moved, polygon_parts

EPITHELIUM, LUMEN, STROMA, FAT, VESSEL = "epithelium", "lumen", "intralobular stroma", "fat", "vessel"
EXTRALOBULAR, BORDER = "extralobular stroma", "border"
CLASSES = (EPITHELIUM, LUMEN, STROMA, EXTRALOBULAR, FAT, VESSEL)
# The measures that are unknown if no slide of the cohort has this label.
MEASURES_NEEDING = {
    VESSEL: ["vessel_count", "vessel_area_um2"],
    FAT: ["fat_area_um2"],
    LUMEN: ["large_lumen_count"],
}
# A hole in epithelium counts as lumen. It is ranked as slightly larger, so a shape that fills it exactly wins.
HOLE_HANDICAP = 1 + 1e-6
# Outlines traced from pixels are staircases, whose every step would be buffered.
TOLERANCE_UM = 0.5
# Narrower than any acinus. What is thinner is a duct's cuff, or a strand between two lobules.
THINNEST_UM = 12.0


def _without_holes(polygons: np.ndarray) -> np.ndarray:
    return shapely.polygons(shapely.get_exterior_ring(polygons))


def _holes(polygons: np.ndarray) -> np.ndarray:
    rings, owners = shapely.get_rings(polygons, return_index=True)
    return shapely.polygons(rings[1:][owners[1:] == owners[:-1]])


class Tissues:
    """A slide's labelled polygons, the topmost first. As in training, the smaller of two shapes lies on top."""

    def __init__(self, shapes: pd.DataFrame, mpp: float) -> None:
        whole = moved(shapes["geometry"].to_numpy(), 0, mpp)
        polygons, sources = polygon_parts(whole)
        labels = shapes["label"].replace(BORDER, STROMA).to_numpy(object)[sources]
        lumens = _holes(polygons[labels == EPITHELIUM])
        sizes = np.append(shapely.area(whole)[sources], shapely.area(lumens) * HOLE_HANDICAP)
        order = np.argsort(sizes, kind="stable")
        self.polygons = np.append(polygons, lumens)[order]
        self.labels = np.append(labels, [LUMEN] * len(lumens))[order]
        self._tree = shapely.STRtree(self.polygons)

    def of(self, label: str) -> np.ndarray:
        """The polygons that have this label."""
        return self.polygons[self.labels == label]

    def near(self, region: shapely.Geometry) -> np.ndarray:
        """The indices of the polygons whose bounding boxes meet the region's, the topmost first."""
        return np.sort(self._tree.query(region))

    def showing(self, region: shapely.Geometry) -> dict[str, np.ndarray]:
        """The visible pieces of each class around a region, with the whole of any acinus that reaches into it."""
        near = self.near(region)
        acini = self.polygons[near[self.labels[near] == EPITHELIUM]]
        frame = shapely.box(*shapely.total_bounds([region, *acini[shapely.intersects(region, acini)]]))
        near = self.near(frame)
        # Stroma that lies under everything else covers nothing, and may be as large as the slide.
        near = near[near <= near[self.labels[near] != EXTRALOBULAR].max(initial=-1)]
        clipped = self.polygons[near]
        crossing = ~shapely.covers(frame, shapely.envelope(clipped))
        clipped[crossing] = shapely.intersection(clipped[crossing], frame)
        clipped, sources = polygon_parts(clipped)

        below, above = shapely.STRtree(clipped).query(clipped, predicate="intersects")
        shown = clipped.copy()
        for row, covering in pd.Series(clipped[above[above < below]]).groupby(below[above < below]):
            shown[row] = clipped[row] - shapely.union_all(covering)
        pieces, owners = polygon_parts(shown)
        labels = self.labels[near][sources][owners]
        return {label: pieces[labels == label] for label in CLASSES if label != EXTRALOBULAR}


def circle_area(diameter: float) -> float:
    """The area of a circle of this diameter."""
    return math.pi / 4 * diameter**2


def lobular_outlines(tissues: Tissues, widest_acinus_um: float, gap_um: float) -> np.ndarray:
    """Outline the lobular tissue: intralobular stroma and the acini beside it, with gaps closed and holes filled.

    A duct is included only if such tissue surrounds it, so one that runs past a lobule is not joined to it.
    """
    largest = circle_area(widest_acinus_um)
    stroma = _simplified(tissues.of(STROMA))
    acini = _simplified(_without_holes(tissues.of(EPITHELIUM)))
    acini = acini[shapely.area(acini) <= largest]
    acini = acini[np.unique(shapely.STRtree(acini).query(stroma, "dwithin", gap_um)[1])]
    pieces = np.append(_small_holes_filled(stroma, largest), acini)
    joined, _ = polygon_parts(shapely.disjoint_subset_union_all(_grown(pieces, gap_um / 2)))
    cores = _grown(_small_holes_filled(joined, largest), -(gap_um + THINNEST_UM) / 2)
    outlines, _ = polygon_parts(
        _grown(_without_holes(polygon_parts(cores)[0]), THINNEST_UM / 2 + 2 * TOLERANCE_UM)
    )
    # An island in a hole that was filled is part of the lobule round it.
    outer, inner = shapely.STRtree(outlines).query(outlines, "covers")
    return np.delete(outlines, inner[outer != inner])


def _simplified(polygons: np.ndarray) -> np.ndarray:
    return shapely.simplify(polygons, TOLERANCE_UM)


def _grown(polygons: np.ndarray, distance: float) -> np.ndarray:
    # Mitred, so that closing and opening give a corner back as it was.
    return shapely.buffer(polygons, distance, join_style="mitre", mitre_limit=1.5)


def _small_holes_filled(polygons: np.ndarray, largest: float) -> np.ndarray:
    result = _without_holes(polygons)
    for row in np.flatnonzero(shapely.get_num_interior_rings(polygons)):
        inside = _holes(polygons[row : row + 1])
        kept = shapely.get_exterior_ring(inside[shapely.area(inside) > largest])
        result[row] = shapely.Polygon(result[row].exterior, list(kept))
    return result


class LobuleMeasures(NamedTuple):
    """The nine measures of one lobule. docs/studies/involution.md defines them."""

    tdlu_area_um2: float
    acini_count: int
    epithelial_area_um2: float
    epithelium_to_stroma: float
    vessel_count: int
    vessel_area_um2: float
    fat_area_um2: float
    mean_acinus_area_um2: float
    large_lumen_count: int


MEASURES = list(LobuleMeasures._fields)


MEASURE_TITLES = dict(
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
) | {"mean_level": "Readers' level", "mean_forest_level": "Forest's level"}


def measure_lobule(
    tissues: Tissues, region: Geometry, body: Geometry, smallest_acinus: float, large_lumen: float
) -> LobuleMeasures:
    """Take the nine measures of one lobule.

    Args:
        tissues: The slide's tissue classes.
        region: The lobule's outline, or a box around it.
        body: The lobular tissue within `region`. Fat and vessels count only there.
        smallest_acinus: The area of epithelium that an acinus must exceed.
        large_lumen: The area that a large lumen must exceed.
    """
    shapely.prepare([region, body])
    shown = tissues.showing(region)
    epithelium, lumen, stroma = (_areas_in(region, shown[name]) for name in (EPITHELIUM, LUMEN, STROMA))
    vessels = _areas_in(body, shown[VESSEL])
    walls = shapely.area(shown[EPITHELIUM])
    counted = (walls > smallest_acinus) & (epithelium > walls / 2)
    lumens = _lumen_areas(shown[EPITHELIUM], shown[LUMEN])[counted]
    return LobuleMeasures(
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
    """The area of lumen within each piece of epithelium.

    It uses convex hulls rather than holes, since a thin wall is often segmented with a break in it.
    """
    hulls = shapely.convex_hull(walls)
    lumen, wall = shapely.STRtree(hulls).query(shapely.point_on_surface(lumens), "within")
    innermost_first = np.argsort(shapely.area(hulls)[wall], kind="stable")
    lumen, first = np.unique(lumen[innermost_first], return_index=True)
    return np.bincount(wall[innermost_first][first], shapely.area(lumens)[lumen], len(walls))
