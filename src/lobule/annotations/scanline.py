"""Painting polygons into windows by the pixel-centre rule.

A centre on a left or top edge is inside, and one on a right or bottom edge is outside, so neighbours never
share a pixel or leave a gap. Such ties are the norm when a mask's outlines are drawn at half resolution,
and neither OpenCV nor GDAL breaks them this way.
"""

import numpy as np
import shapely

from lobule.annotations.geometry import polygon_parts
from lobule.frame import Window

MOST_VERTICES = 2000


class PolygonPainter:
    """Paints position + 1 of each geometry. Later geometries cover earlier ones."""

    def __init__(self, geometries: np.ndarray) -> None:
        self._pieces, self._owners = _small_pieces(geometries)
        self._tree = shapely.STRtree(self._pieces)

    def touches(self, window: Window) -> bool:
        """Whether any area lies in the window. Sharing an edge with it isn't enough."""
        inside = np.add(window.corners, np.array([1, 1, -1, -1]) * 1e-6)
        return bool(self._tree.query(shapely.box(*inside), predicate="intersects").size)

    def overlapping(self, other: "PolygonPainter") -> np.ndarray:
        """The positions of the geometries that share some area, and not just an edge, with the other's."""
        covered = self._owners[self._tree.query(other._pieces, predicate="covers")[1]]
        rest = np.flatnonzero(~np.isin(self._owners, covered))
        ours, theirs = other._tree.query(self._pieces[rest], predicate="intersects")
        sharing = ~shapely.touches(self._pieces[rest[ours]], other._pieces[theirs])
        return np.union1d(covered, self._owners[rest[ours[sharing]]])

    def paint(self, window: Window) -> np.ndarray:
        canvas = np.zeros(window.height * window.width, np.int32)
        near = np.sort(self._tree.query(shapely.box(*window.corners)))
        if near.size:
            pieces, starts, ends = _spans(self._pieces[near], window)
            values = self._owners[near][pieces] + 1
            for start, end, value in zip(starts.tolist(), ends.tolist(), values.tolist(), strict=True):
                canvas[start:end] = value
        return canvas.reshape(window.height, window.width)


def _small_pieces(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Halve long outlines until they are short, so that a window costs only what lies near it.

    Returns the pieces and the position of each one's source, in the order of the sources.
    """
    done, done_owners = [geometries[:0]], [np.empty(0, np.intp)]
    owners = np.arange(len(geometries))
    while len(geometries):
        bounds = shapely.bounds(geometries)
        sides = bounds[:, 2:] - bounds[:, :2]
        long = (shapely.get_num_coordinates(geometries) > MOST_VERTICES) & (sides.max(axis=1) > 8)
        done.append(geometries[~long])
        done_owners.append(owners[~long])
        bounds, axis, each = bounds[long], sides[long].argmax(axis=1), np.arange(long.sum())
        first, second = bounds + np.array([-1, -1, 1, 1]), bounds + np.array([-1, -1, 1, 1])
        first[each, axis + 2] = second[each, axis] = (bounds[each, axis] + bounds[each, axis + 2]) // 2
        halves = shapely.intersection(
            np.tile(geometries[long], 2), shapely.box(*np.vstack([first, second]).T)
        )
        geometries, sources = polygon_parts(halves)
        owners = np.tile(owners[long], 2)[sources]
    owners = np.concatenate(done_owners)
    order = np.argsort(owners, kind="stable")
    return np.concatenate(done)[order], owners[order]


def _spans(geometries: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The runs of pixels inside each geometry, in order: (geometry, start, end) in the flattened window."""
    parts, geometry_of_part = shapely.get_parts(geometries, return_index=True)
    rings, part_of_ring = shapely.get_rings(parts, return_index=True)
    vertices, ring = shapely.get_coordinates(rings, return_index=True)
    x, y = ((vertices - (window.x, window.y)) / window.downsample - 0.5).T  # centres at whole numbers

    edges = np.flatnonzero(ring[:-1] == ring[1:])
    upwards = y[edges] > y[edges + 1]
    top, bottom = edges + upwards, edges + ~upwards
    first_row, end_row = (_next_centre(y[end], window.height) for end in (top, bottom))
    counts = end_row - first_row
    rows = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - first_row, counts)
    top, bottom = np.repeat(top, counts), np.repeat(bottom, counts)
    crossings = x[top] + (rows - y[top]) * (x[bottom] - x[top]) / (y[bottom] - y[top])

    # Each row crosses each outline an even number of times, so sorted crossings pair up into runs.
    stride = window.width * window.height + 1
    places = rows * window.width + _next_centre(crossings, window.width)
    owners, places = np.divmod(np.sort(geometry_of_part[part_of_ring[ring[top]]] * stride + places), stride)
    filled = places[0::2] < places[1::2]
    return owners[0::2][filled], places[0::2][filled], places[1::2][filled]


def _next_centre(positions: np.ndarray, size: int) -> np.ndarray:
    # The allowance keeps rounding from breaking one tie differently in two windows.
    return np.clip(np.ceil(positions - 1e-7), 0, size).astype(np.int64)
