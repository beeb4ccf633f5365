"""Delaunay triangles, Voronoi cells and the spanning tree of nuclei, kept within their regions."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay, QhullError

from lobule.analyses.morphometry.nuclei import TIE_UM, Nuclei


@dataclass(frozen=True)
class Tessellation:
    """Points are complex numbers, in microns."""

    triangles: np.ndarray
    """Of nuclei in one region, with the centre of their circle inside a region too."""
    tree: np.ndarray
    """Pairs of nuclei; a tree for each region."""
    cell: np.ndarray
    """The nucleus that each corner belongs to. A cell's corners are together, and in turn."""
    corners: np.ndarray
    following: np.ndarray

    @classmethod
    def of(cls, nuclei: Nuclei) -> "Tessellation":
        points = nuclei.centres_um @ [1, 1j]
        triangles, hull = _triangulated(nuclei.centres_um)
        centres = _circumcentres(points[triangles])
        shapely.prepare(nuclei.area)
        inside = shapely.intersects_xy(nuclei.area, centres.real / nuclei.mpp, centres.imag / nuclei.mpp)
        inside &= np.ptp(nuclei.region[triangles], axis=1) == 0
        closed = np.ones(len(points), bool)
        closed[hull] = closed[triangles[~inside]] = False

        cell, corners = triangles[closed[triangles]], np.repeat(centres, closed[triangles].sum(axis=1))
        order = np.lexsort((np.angle(corners - points[cell]), cell))
        cell, corners = cell[order], corners[order]
        # Four nuclei on one circle, as in a square lattice, give two triangles the same centre.
        distinct = np.abs(corners[_next_in_cell(cell)] - corners) > TIE_UM
        cell, corners = cell[distinct], corners[distinct]
        return cls(triangles[inside], _tree(nuclei, triangles), cell, corners, corners[_next_in_cell(cell)])


def _triangulated(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        delaunay = Delaunay(centres - centres.mean(axis=0))
    except QhullError:  # under three nuclei, or all in a line
        return np.empty((0, 3), np.int32), np.empty((0, 2), np.int32)
    return delaunay.simplices, delaunay.convex_hull


def _circumcentres(triangles: np.ndarray) -> np.ndarray:
    b, c = (triangles[:, 1:] - triangles[:, :1]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        centres = triangles[:, 0] + (abs(b) ** 2 * c - abs(c) ** 2 * b) / (2j * (b.conj() * c).imag)
    # A flat triangle's centre is nowhere, and (-1, -1) is off every slide.
    return np.where(np.isfinite(centres), centres, -1 - 1j)


def _next_in_cell(cell: np.ndarray) -> np.ndarray:
    last = np.diff(cell, append=-1) != 0
    return np.where(last, np.searchsorted(cell, cell), np.arange(len(cell)) + 1)


def _tree(nuclei: Nuclei, triangles: np.ndarray) -> np.ndarray:
    sides = np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    sides = sides[nuclei.region[sides[:, 0]] == nuclei.region[sides[:, 1]]]
    graph = sparse.csr_array((np.ones(len(sides)), sides.T), shape=(len(nuclei),) * 2).tocoo()
    graph.data = nuclei.lengths(np.column_stack(graph.coords))
    return np.column_stack(minimum_spanning_tree(graph).nonzero())
