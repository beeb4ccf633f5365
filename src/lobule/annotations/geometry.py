"""Turning what drawing tools store into shapely geometry."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import shapely
from shapely import Geometry

# What building a shape from a file's values raises when they have the wrong form.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, shapely.errors.ShapelyError)
CURVE_TOLERANCE = 0.1  # level-0 pixels between a curve and the polygon that stands for it
SPLINE_STEPS = (4, 256)  # the fewest and the most vertices between two control points


def vertex_array(vertices: Any) -> np.ndarray:
    """(n, 2) floats, without any height. Raises ValueError or TypeError for anything else."""
    array = np.array(vertices, dtype=float)
    if not array.size:
        return np.empty((0, 2))
    if array.ndim != 2 or array.shape[1] < 2 or not np.isfinite(array[:, :2]).all():
        raise ValueError("coordinates must be pairs of numbers")
    return array[:, :2]


def polygon(outline: np.ndarray, holes: Sequence[np.ndarray] = ()) -> Geometry:
    """Empty where a stray click left too few vertices."""
    if len(outline) < 3:
        return shapely.Polygon()
    return shapely.Polygon(outline, [hole for hole in holes if len(hole) >= 3])


def line(vertices: np.ndarray) -> Geometry:
    return shapely.LineString(vertices if len(vertices) >= 2 else None)


def rectangle(vertices: np.ndarray) -> Geometry:
    """Two vertices are opposite corners. More are an outline, whatever the tool calls it."""
    if len(vertices) == 2:
        return shapely.box(*vertices.min(axis=0), *vertices.max(axis=0))
    return polygon(vertices)


def ellipse(centre: np.ndarray, radii: np.ndarray) -> Geometry:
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
    """From GeoJSON-style lists of rings of [x, y], several times faster than one by one."""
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
    """Valid, keeping all that an outline encloses: both lobes of a bow tie, and no hole in a loop."""
    return shapely.make_valid(geometries, method="structure", keep_collapsed=False)


def moved(geometries: Any, offset: Any, scale: Any = 1.0) -> Any:
    """Scale, then shift."""
    if not np.any(offset) and np.all(np.equal(scale, 1)):
        return geometries
    return shapely.transform(geometries, lambda vertices: vertices * scale + offset)


def polygon_parts(geometries: Any) -> tuple[np.ndarray, np.ndarray]:
    """The polygons in results of clipping, which can hold stray lines, and the position of each's source."""
    parts, sources = shapely.get_parts(geometries, return_index=True)
    areas = shapely.area(parts) > 0
    return parts[areas], sources[areas]
