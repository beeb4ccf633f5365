"""Outlines as smooth, evenly spaced contours: complex numbers x + iy, in microns from the centroid.

A mask's outline is a staircase, a quarter longer than the nucleus's edge at any resolution. Smoothing at a
fixed length makes it measure as a drawn outline does.
"""

import numpy as np
import shapely
from scipy import fft

from lobule.analyses.morphometry.summaries import first_largest

POINTS, FINE_POINTS = 64, 256
# However short an outline is, its harmonics up to this one are kept.
LOWEST_CUT = 4


def smooth_contours(outlines: np.ndarray, mpp: float, smoothing_um: float) -> np.ndarray:
    """(nuclei, POINTS), turning from x towards y. Ripples shorter than `smoothing_um` are gone."""
    fine, length = _along_outlines(outlines, mpp)
    cut = np.maximum(length / smoothing_um, LOWEST_CUT)
    harmonics = fft.fftfreq(FINE_POINTS, 1 / FINE_POINTS)
    # Flat at the top, unlike a Gaussian, so that ellipses are not rounded off.
    fine = fft.ifft(fft.fft(fine) / (1 + harmonics**8 / cut[:, None] ** 8))
    contours = _evenly_spaced(fine)
    following = np.roll(contours, -1, axis=1)
    fan = fan_areas(contours, following)
    return contours - ((fan * (contours + following)).sum(axis=1) / (3 * fan.sum(axis=1)))[:, None]


def fan_areas(points: np.ndarray, following: np.ndarray) -> np.ndarray:
    """Of the triangles between the origin and each side."""
    return (points.conj() * following).imag / 2


def _along_outlines(outlines: np.ndarray, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    rings = shapely.get_exterior_ring(shapely.orient_polygons(outlines))
    vertices, ring = shapely.get_coordinates(rings, return_index=True)
    points = (vertices - shapely.get_coordinates(shapely.centroid(outlines))[ring]) @ [mpp, mpp * 1j]
    along = np.append(0, np.abs(np.diff(points)).cumsum())
    first = np.searchsorted(ring, np.arange(len(rings)))
    length = along[np.append(first[1:], len(ring)) - 1] - along[first]
    # Starting from the furthest vertex makes the points the same wherever the file's outline starts.
    start = along[first_largest(np.abs(points), ring, first)] - along[first]
    shares = ((start / length)[:, None] + np.arange(FINE_POINTS) / FINE_POINTS) % 1
    return np.interp(along[first, None] + shares * length[:, None], along, points), length


def _evenly_spaced(contours: np.ndarray) -> np.ndarray:
    closed = np.hstack([contours, contours[:, :1]])
    along = np.abs(np.diff(closed, prepend=closed[:, :1])).cumsum(axis=1)
    apart = 2 * np.arange(len(contours))[:, None]
    places = (along / along[:, -1:] + apart).ravel()
    return np.interp(apart + np.arange(POINTS) / POINTS, places, closed.ravel())
