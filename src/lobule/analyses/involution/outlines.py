"""Where a slide's lobular tissue lies. Everything here is in microns."""

import math

import numpy as np
import shapely

from lobule.analyses.involution.tissues import EPITHELIUM, STROMA, Tissues, filled, holes
from lobule.annotations.geometry import polygon_parts

# Outlines traced from pixels are staircases, whose every step would be buffered.
TOLERANCE_UM = 0.5
# Narrower than any acinus. What is thinner is a duct's cuff, or a strand between two lobules.
THINNEST_UM = 12.0


def circle_area(diameter: float) -> float:
    return math.pi / 4 * diameter**2


def lobular_outlines(tissues: Tissues, widest_acinus_um: float, gap_um: float) -> np.ndarray:
    """Intralobular stroma and the acini at it, with gaps closed and holes filled.

    A duct stays out unless such tissue surrounds it, so one that runs past a lobule doesn't join it.
    """
    largest = circle_area(widest_acinus_um)
    stroma = _simplified(tissues.of(STROMA))
    acini = _simplified(filled(tissues.of(EPITHELIUM)))
    acini = acini[shapely.area(acini) <= largest]
    acini = acini[np.unique(shapely.STRtree(acini).query(stroma, "dwithin", gap_um)[1])]
    pieces = np.append(_small_holes_filled(stroma, largest), acini)
    joined, _ = polygon_parts(shapely.disjoint_subset_union_all(_grown(pieces, gap_um / 2)))
    cores = _grown(_small_holes_filled(joined, largest), -(gap_um + THINNEST_UM) / 2)
    outlines, _ = polygon_parts(_grown(filled(polygon_parts(cores)[0]), THINNEST_UM / 2 + 2 * TOLERANCE_UM))
    # An island in a hole that was filled is part of the lobule round it.
    outer, inner = shapely.STRtree(outlines).query(outlines, "covers")
    return np.delete(outlines, inner[outer != inner])


def _simplified(polygons: np.ndarray) -> np.ndarray:
    return shapely.simplify(polygons, TOLERANCE_UM)


def _grown(polygons: np.ndarray, distance: float) -> np.ndarray:
    # Mitred, so that closing and opening give a corner back as it was.
    return shapely.buffer(polygons, distance, join_style="mitre", mitre_limit=1.5)


def _small_holes_filled(polygons: np.ndarray, largest: float) -> np.ndarray:
    result = filled(polygons)
    for row in np.flatnonzero(shapely.get_num_interior_rings(polygons)):
        inside = holes(polygons[row : row + 1])
        kept = shapely.get_exterior_ring(inside[shapely.area(inside) > largest])
        result[row] = shapely.Polygon(result[row].exterior, list(kept))
    return result
