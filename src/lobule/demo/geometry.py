"""The demo's drawing tools: organic outlines, patterns of points, and smooth noise. Lengths are in microns."""

import cv2
import numpy as np
import shapely
from numpy.random import Generator
from scipy.spatial import KDTree
from shapely import Polygon

GRID_UM = 2.0
SUBPIXEL_BITS = 4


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
    """The largest piece of a shape after it is inset and its corners are rounded. It may be empty."""
    core = shapely.get_parts(shapely.buffer(shape, -radius - inset, quad_segs=4))
    return max(core, key=shapely.area).buffer(radius, quad_segs=6)


def lattice(rng: Generator, region: Polygon, pitch: float, jitter: float = 0.15) -> np.ndarray:
    """Evenly packed points in a region: a rotated hexagonal lattice, jittered by a share of its pitch."""
    if region.is_empty:
        return np.empty((0, 2))
    left, top, right, bottom = region.bounds
    reach = int(np.hypot(right - left, bottom - top) / pitch * 0.6) + 1
    row, column = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    grid = (column + row % 2 / 2 + 1j * row * 0.866) * np.exp(1j * rng.uniform(0, np.pi))
    points = (as_points(grid) + rng.normal(0, jitter, (len(grid), 2))) * pitch
    points += (left + right) / 2, (top + bottom) / 2
    return points[shapely.contains_xy(region, *points.T)]


def packed_points(rng: Generator, region: Polygon, pitch: float) -> np.ndarray:
    """Points packed as cells are: evenly but not in rows, with the outermost along the region's edge."""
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


def points_along(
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


def voronoi_tiles(points: np.ndarray, region: Polygon) -> np.ndarray:
    """Divide a region into the Voronoi cells of the points in it."""
    tiles = shapely.voronoi_polygons(shapely.multipoints(points), extend_to=region)
    return shapely.intersection(shapely.get_parts(tiles), region)


def as_points(plane: np.ndarray) -> np.ndarray:
    """Convert complex numbers, which are easy to rotate, to (x, y)."""
    return np.stack([plane.real, plane.imag], axis=-1)


def noise(rng: Generator, side: int, grain: float) -> np.ndarray:
    """A square of smooth noise with a standard deviation near 1, whose features are `grain` pixels wide."""
    knots = min(int(side / grain) + 2, side)
    coarse = (rng.random((knots, knots), dtype=np.float32) - np.float32(0.5)) * np.float32(4)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def fixed_point(points_um: np.ndarray, mpp: float) -> np.ndarray:
    """Convert microns to OpenCV's subpixel coordinates, in which whole numbers are the centres of pixels."""
    return np.rint((points_um / mpp - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)


def fill(canvas: np.ndarray, shape: shapely.Geometry, value: int, mpp: float) -> None:
    """Paint a shape onto a canvas whose pixels are `mpp` microns wide."""
    rings = shapely.get_rings(shapely.get_parts(shape))
    points = [fixed_point(shapely.get_coordinates(ring), mpp) for ring in rings]
    cv2.fillPoly(canvas, points, (value,), shift=SUBPIXEL_BITS)


def field_at(field: np.ndarray, points_um: np.ndarray) -> np.ndarray:
    """The values at some points of a field, which is an array with a cell every GRID_UM."""
    column, row = np.clip((points_um / GRID_UM).astype(int), 0, len(field) - 1).T
    return field[row, column]
