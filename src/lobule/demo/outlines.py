"""Organic outlines and point patterns. Lengths are in microns."""

import numpy as np
import shapely
from numpy.random import Generator
from scipy.spatial import KDTree
from shapely import Polygon


def blob(
    rng: Generator, centre: np.ndarray, radius: float, *, stretch: float = 1.0, wobble: float = 0.05
) -> Polygon:
    """A smooth, uneven oval of about the area of a circle, `stretch` times as long as it is wide."""
    turn = np.linspace(0, 2 * np.pi, int(np.clip(radius, 16, 64)), endpoint=False)
    orders = np.arange(2, 7)[:, None]
    waves = rng.normal(0, 2 * wobble / orders) * np.cos(orders * turn + rng.uniform(0, 7, orders.shape))
    oval = np.cos(turn) * stretch**0.5 + 1j * np.sin(turn) / stretch**0.5
    ring = radius * np.exp(waves.sum(axis=0)) * oval * np.exp(1j * rng.uniform(0, np.pi))
    return Polygon(centre + as_points(ring))


def rounded(shape: shapely.Geometry, radius: float, inset: float = 0.0) -> Polygon:
    """The largest piece of a shape once it is inset and its corners are rounded. It may be empty."""
    core = shapely.get_parts(shapely.buffer(shape, -radius - inset, quad_segs=4))
    return max(core, key=shapely.area).buffer(radius, quad_segs=6)


def lattice(rng: Generator, region: Polygon, pitch: float, jitter: float = 0.15) -> np.ndarray:
    """Evenly packed points in a region: a turned hexagonal lattice, shaken by a share of its pitch."""
    if region.is_empty:
        return np.empty((0, 2))
    left, top, right, bottom = region.bounds
    reach = int(np.hypot(right - left, bottom - top) / pitch * 0.6) + 1
    row, column = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    grid = (column + row % 2 / 2 + 1j * row * 0.866) * np.exp(1j * rng.uniform(0, np.pi))
    points = (as_points(grid) + rng.normal(0, jitter, (len(grid), 2))) * pitch
    points += (left + right) / 2, (top + bottom) / 2
    return points[shapely.contains_xy(region, *points.T)]


def jostled(rng: Generator, region: Polygon, pitch: float) -> np.ndarray:
    """Points packed as cells are, evenly but in no rows, with the outermost lining the region's edge."""
    points = lattice(rng, region.buffer(0.55 * pitch, quad_segs=2), pitch, jitter=0.5)
    for _ in range(6):
        first, second = KDTree(points).query_pairs(pitch, output_type="ndarray").T
        offset = points[second] - points[first]
        push = 0.45 * offset * (pitch / np.linalg.norm(offset, axis=1, keepdims=True).clip(1e-6) - 1)
        np.add.at(points, second, push)
        np.add.at(points, first, -push)
        strayed = ~shapely.contains_xy(region, *points.T)
        ways_back = shapely.shortest_line(shapely.points(points[strayed]), region)
        points[strayed] = shapely.get_coordinates(ways_back)[1::2]
    return points


def around(
    rng: Generator, shape: Polygon, inset: float, pitch: float, jitter: float
) -> tuple[np.ndarray, np.ndarray]:
    """Points in single file just inside an outline, and the outline's direction at each."""
    ring = shapely.get_coordinates(shape.exterior) @ np.array([1, 1j])
    travelled = np.r_[0, np.abs(np.diff(ring)).cumsum()]
    count = max(int((travelled[-1] - 2 * np.pi * inset) / pitch), 1)
    stops = (np.arange(count) + rng.random() + rng.normal(0, jitter, count)) * travelled[-1] / count
    behind, here, ahead = (np.interp((stops + step) % travelled[-1], travelled, ring) for step in (-3, 0, 3))
    direction = np.angle(ahead - behind)
    inward = 1j * np.exp(1j * direction) * (1 if shape.exterior.is_ccw else -1)
    return as_points(here + inset * inward), direction


def mosaic(points: np.ndarray, region: Polygon) -> np.ndarray:
    """Share a region out among the points in it, each taking what is nearest."""
    tiles = shapely.voronoi_polygons(shapely.multipoints(points), extend_to=region)
    return shapely.intersection(shapely.get_parts(tiles), region)


def as_points(plane: np.ndarray) -> np.ndarray:
    """Complex numbers, which are easy to turn, as (x, y)."""
    return np.stack([plane.real, plane.imag], axis=-1)
