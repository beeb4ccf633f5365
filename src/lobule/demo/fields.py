"""Quantities that vary smoothly over a slide, held on a coarse grid."""

import cv2
import numpy as np
import shapely
from numpy.random import Generator

from lobule.demo.structures import Structure

GRID_UM = 2.0
SUBPIXEL_BITS = 4


def noise(rng: Generator, side: int, grain: float) -> np.ndarray:
    """A square of smooth noise with a deviation near 1, whose features are `grain` pixels wide."""
    knots = min(int(side / grain) + 2, side)
    coarse = (rng.random((knots, knots), dtype=np.float32) - np.float32(0.5)) * np.float32(4)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def fixed_point(points_um: np.ndarray, mpp: float) -> np.ndarray:
    """Coordinates as OpenCV draws them: it puts a pixel's centre, not its corner, at whole numbers."""
    return np.rint((points_um / mpp - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)


def fill(canvas: np.ndarray, shape: shapely.Geometry, value: int, mpp: float) -> None:
    rings = shapely.get_rings(shapely.get_parts(shape))
    points = [fixed_point(shapely.get_coordinates(ring), mpp) for ring in rings]
    cv2.fillPoly(canvas, points, (value,), shift=SUBPIXEL_BITS)


def at(field: np.ndarray, points_um: np.ndarray) -> np.ndarray:
    column, row = np.clip((points_um / GRID_UM).astype(int), 0, len(field) - 1).T
    return field[row, column]


def distance_to(structures: list[Structure], side_um: float) -> np.ndarray:
    """Microns to the nearest of some structures, and the slide's side where there are none."""
    outside = np.ones((round(side_um / GRID_UM),) * 2, np.uint8)
    for structure in structures:
        fill(outside, structure.outline, 0, GRID_UM)
    return np.minimum(cv2.distanceTransform(outside, cv2.DIST_L2, 5), side_um / GRID_UM) * GRID_UM


def fibre_directions(rng: Generator, tissue: Structure, side_um: float) -> np.ndarray:
    """The angle of the collagen, which sweeps across open stroma and wraps round whatever lies in it."""
    distance = distance_to(tissue.find("duct", "lobule", "fat", "nest"), side_um)
    down, across = np.gradient(cv2.GaussianBlur(distance, (0, 0), 2))
    # A fibre has no head or tail, so directions are blended as doubled angles.
    wrapping = (down - 1j * across) ** 2 * 4 * np.exp(-distance / 22)
    sweep = rng.uniform(0, 7) + 1.3 * noise(rng, len(distance), 170 / GRID_UM)
    return np.angle(wrapping + np.cos(sweep) + 1j * np.sin(sweep)) / 2
