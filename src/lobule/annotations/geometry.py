"""Turning what drawing tools store into shapely geometry, and painting polygons into windows."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import shapely
from shapely import Geometry

from lobule.frame import Window

# What building a shape from a file's values raises when they have the wrong form.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, shapely.errors.ShapelyError)
CURVE_TOLERANCE = 0.1  # level-0 pixels between a curve and the polygon that stands for it
SPLINE_STEPS = (4, 256)  # the fewest and the most vertices between two control points

MOST_VERTICES = 2000  # in one piece of an outline that is painted


def vertex_array(vertices: Any) -> np.ndarray:
    """(n, 2) floats, without any height. Raises ValueError or TypeError for anything else."""
    array = np.array(vertices, dtype=float)
    if not array.size:
        return np.empty((0, 2))
    if array.ndim != 2 or array.shape[1] < 2 or not np.isfinite(array[:, :2]).all():
        raise ValueError("coordinates must be pairs of numbers")
    return array[:, :2]


def polygon(outline: np.ndarray, holes: Sequence[np.ndarray] = ()) -> Geometry:
    """A polygon with holes. It is empty if a stray click left fewer than three vertices."""
    if len(outline) < 3:
        return shapely.Polygon()
    return shapely.Polygon(outline, [hole for hole in holes if len(hole) >= 3])


def line(vertices: np.ndarray) -> Geometry:
    """A line through the vertices. It is empty if there are fewer than two."""
    return shapely.LineString(vertices if len(vertices) >= 2 else None)


def rectangle(vertices: np.ndarray) -> Geometry:
    """A rectangle from two opposite corners. More vertices are read as an outline, whatever the tool says."""
    if len(vertices) == 2:
        return shapely.box(*vertices.min(axis=0), *vertices.max(axis=0))
    return polygon(vertices)


def ellipse(centre: np.ndarray, radii: np.ndarray) -> Geometry:
    """An upright ellipse as a polygon, within `CURVE_TOLERANCE` of the curve."""
    quarter = np.pi / 2 * np.sqrt(np.abs(radii).max() / (8 * CURVE_TOLERANCE))
    angles = np.linspace(0, 2 * np.pi, 4 * int(np.clip(np.ceil(quarter), 16, 512)), endpoint=False)
    return polygon(centre + radii * np.column_stack([np.cos(angles), np.sin(angles)]))


def spline(controls: np.ndarray) -> Geometry:
    """The closed centripetal Catmull-Rom curve through the control points, which is what ASAP draws."""
    from scipy.interpolate import CubicHermiteSpline

    controls = controls[(controls != np.roll(controls, 1, axis=0)).any(axis=1)]  # double clicks
    if len(controls) < 3:
        return polygon(controls)
    # Centripetal: the curve takes a time of sqrt(distance) from each control point to the next.
    chords = np.roll(controls, -1, axis=0) - controls
    times = np.sqrt(np.linalg.norm(chords, axis=1, keepdims=True))
    speeds = chords / times
    speeds_before, times_before = np.roll(speeds, 1, axis=0), np.roll(times, 1, axis=0)
    tangents = (speeds_before * times + speeds * times_before) / (times_before + times)
    knots = np.append(0, times.cumsum())
    curve = CubicHermiteSpline(
        knots, np.vstack([controls, controls[:1]]), np.vstack([tangents, tangents[:1]])
    )
    # A chord strays from its curve by about its length over the square of the number of steps.
    steps = np.ceil(times[:, 0] / np.sqrt(CURVE_TOLERANCE)).clip(*SPLINE_STEPS).astype(int)
    spans = zip(knots, knots[1:], steps, strict=False)
    return polygon(curve(np.concatenate([np.linspace(*span, endpoint=False) for span in spans])))


def polygons_in_bulk(polygons: Sequence[Sequence[Sequence[Any]]]) -> np.ndarray:
    """Build polygons from GeoJSON's lists of rings of [x, y], several times faster than one by one."""
    if not polygons:
        return np.empty(0, object)
    rings = list(chain.from_iterable(polygons))
    lengths = np.fromiter(map(len, rings), np.intp, len(rings))
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(rings)), float)
    if not (lengths.size and lengths.min() >= 4 and np.isfinite(numbers).all()):
        raise ValueError("a ring needs four finite vertices")
    vertices = numbers.reshape(lengths.sum(), 2)
    closed = shapely.linearrings(vertices, indices=np.repeat(np.arange(len(rings)), lengths))
    owners = np.repeat(np.arange(len(polygons)), list(map(len, polygons)))
    return shapely.polygons(closed, indices=owners, out=np.full(len(polygons), shapely.Polygon(), object))


def repaired(geometries: Any) -> Any:
    """Make geometries valid, keeping all that they enclose: both lobes of a bow tie, and the inside of a loop."""
    return shapely.make_valid(geometries, method="structure", keep_collapsed=False)


def moved(geometries: Any, offset: Any, scale: Any = 1.0) -> Any:
    """Multiply the geometries' coordinates by `scale`, and then add `offset`."""
    if not np.any(offset) and np.all(np.equal(scale, 1)):
        return geometries
    return shapely.transform(geometries, lambda vertices: vertices * scale + offset)


def polygon_parts(geometries: Any) -> tuple[np.ndarray, np.ndarray]:
    """Split geometries into single polygons, and give the position of the geometry that each came from.

    The stray lines and points that clipping leaves are dropped.
    """
    parts, sources = shapely.get_parts(geometries, return_index=True)
    areas = shapely.area(parts) > 0
    return parts[areas], sources[areas]


class PolygonPainter:
    """Paints polygons into any window of a slide. Later geometries cover earlier ones.

    A pixel belongs to a polygon if its centre does. A centre on a left or top edge is inside, and one on a right or
    bottom edge is outside, so neighbours never share a pixel or leave a gap. Such ties are the norm when a mask's
    outlines are drawn at half resolution, and neither OpenCV nor GDAL breaks them this way.
    """

    def __init__(self, geometries: np.ndarray) -> None:
        self._pieces, self._owners = _small_pieces(geometries)
        self._tree = shapely.STRtree(self._pieces)

    def touches(self, window: Window) -> bool:
        """Whether any area lies in the window. Sharing an edge with it isn't enough."""
        inside = np.add(window.corners, np.array([1, 1, -1, -1]) * 1e-6)
        return bool(self._tree.query(shapely.box(*inside), predicate="intersects").size)

    def near(self, window: Window) -> np.ndarray:
        """The pieces of outline that may reach into a window."""
        return self._pieces[self._tree.query(shapely.box(*window.corners))]

    def overlapping(self, other: "PolygonPainter") -> np.ndarray:
        """The positions of the geometries that share some area, and not just an edge, with the other's."""
        covered = self._owners[self._tree.query(other._pieces, predicate="covers")[1]]
        rest = np.flatnonzero(~np.isin(self._owners, covered))
        ours, theirs = other._tree.query(self._pieces[rest], predicate="intersects")
        sharing = ~shapely.touches(self._pieces[rest[ours]], other._pieces[theirs])
        return np.union1d(covered, self._owners[rest[ours[sharing]]])

    def paint(self, window: Window) -> np.ndarray:
        """An int32 image of the window, in which a pixel holds its geometry's position + 1, or 0."""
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
