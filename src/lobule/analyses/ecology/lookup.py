"""Finding the cells in an outline. Positions are sorted by x, which also makes neighbour searches quicker."""

from collections.abc import Iterator

import numpy as np
import shapely


def members(outlines: np.ndarray, xy: np.ndarray) -> Iterator[np.ndarray]:
    """For each outline, the rows of `xy` in it. Far cheaper than a spatial index of millions of points."""
    x, y = np.ascontiguousarray(xy.T)
    shapely.prepare(outlines)
    for outline, (left, top, right, bottom) in zip(outlines, shapely.bounds(outlines), strict=True):
        start, end = np.searchsorted(x, left), np.searchsorted(x, right, "right")
        near = start + np.flatnonzero((y[start:end] >= top) & (y[start:end] <= bottom))
        yield near[shapely.intersects_xy(outline, x[near], y[near])]


def owners(outlines: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Each position's outline, or -1. Where outlines overlap the smaller wins, so that no cell counts twice."""
    order, owner = np.argsort(-shapely.area(outlines), kind="stable"), np.full(len(xy), -1)
    for index, rows in zip(order, members(outlines[order], xy), strict=True):
        owner[rows] = index
    return owner


def within(area: shapely.Geometry | np.ndarray, xy: np.ndarray) -> np.ndarray:
    return owners(shapely.get_parts(area), xy) >= 0
