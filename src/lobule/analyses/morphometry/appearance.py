"""The shape and texture families of features, which describe each nucleus on its own.

Shapes are measured on smooth, evenly spaced contours, held as complex numbers x + iy in microns from the centroid.
A mask's outline is a staircase, a quarter longer than the nucleus's edge at any resolution. Smoothing it at a fixed
length makes it measure as a drawn outline does.

Texture comes from the co-occurrence of grey levels in neighbouring pixels inside the nucleus.
"""

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy import fft

from lobule.analyses.morphometry.nuclei import Nuclei
from lobule.analyses.morphometry.summaries import (
    HARALICK_NAMES,
    Features,
    Samples,
    first_largest,
    haralick_statistics,
    summarise,
)
from lobule.annotations.geometry import PolygonPainter
from lobule.frame import Box, Window
from lobule.slides import Slide

HARMONICS = (-1, 2, -2, 3, -3, 4, -4, 5, -5, 6)
SHAPE_QUANTITIES = tuple(
    f"shape_{name}"
    for name in (
        *("area_ratio", "distance_ratio", "distance_sd", "distance_variance", "long_short_ratio"),
        *("perimeter_ratio", "smoothness", *(f"hu_{number}" for number in range(1, 8))),
        *("fractal_dimension", *(f"fourier_{number}" for number in range(1, 11))),
    )
)
LONG_STRIDE = 5
# A nucleus that is rounder than this has no long axis.
LEAST_ELONGATION = 1e-4
NUCLEI_AT_ONCE = 512
CONTOUR_POINTS, FINE_POINTS = 64, 256
# However short an outline is, its harmonics up to this one are kept.
LOWEST_CUT = 4
TEXTURE_QUANTITIES = tuple(f"texture_{name}" for name in HARALICK_NAMES)
GREY_LEVELS = 32
BLOCK = 512
# Interpolating blurs, so a scale this close to a whole number of the slide's pixels is rounded to it.
NEAR_WHOLE = 0.1


def measure_shapes(nuclei: Nuclei, smoothing_um: float) -> tuple[Samples, np.ndarray]:
    """The 25 shape values of each nucleus, and the direction of its long axis in radians.

    Both are NaN for a nucleus that the image's edge cuts.
    """
    values = np.full((len(SHAPE_QUANTITIES) + 1, len(nuclei)), np.nan)
    whole = np.flatnonzero(~nuclei.cut)
    for start in range(0, len(whole), NUCLEI_AT_ONCE):
        batch = whole[start : start + NUCLEI_AT_ONCE]
        values[:, batch] = _shape_values(_smooth_contours(nuclei.outlines[batch], nuclei.mpp, smoothing_um))
    return dict(zip(SHAPE_QUANTITIES, values[:-1], strict=True)), values[-1]


def shape_features(samples: Samples) -> Features:
    """The 100 features of the shape family."""
    return summarise(samples, SHAPE_QUANTITIES, ("mean", "sd", "median", "min_max"))


def _shape_values(contours: np.ndarray) -> list[np.ndarray]:
    radii = np.abs(contours)
    longest = radii.max(axis=1)
    variance = radii.var(axis=1, ddof=1) / longest**2
    bumps = radii - (np.roll(radii, 1, axis=1) + np.roll(radii, -1, axis=1)) / 2
    strides = np.arange(1, CONTOUR_POINTS // 2 + 1)
    # The path through every k-th point, averaged over where it starts.
    paths = np.array([np.abs(np.roll(contours, k, axis=1) - contours).sum(axis=1) / k for k in strides])
    spectrum = np.abs(fft.fft(contours))
    area, hu, axis = _moments(contours)
    return [
        area / (np.pi * longest**2),
        radii.mean(axis=1) / longest,
        np.sqrt(variance),
        variance,
        paths[LONG_STRIDE - 1] / paths[0],
        paths[0] ** 2 / area,
        np.abs(bumps).sum(axis=1),
        *hu,
        1 + np.polyfit(-np.log(strides), np.log(paths), 1)[0],
        *_without_rounding_error(spectrum[:, HARMONICS].T / spectrum[:, 1]),
        axis,
    ]


def _moments(a: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Area, Hu's invariants and long axis of the filled contour, from complex moments of its fan of triangles."""
    b = np.roll(a, -1, axis=1)
    fan = fan_areas(a, b)
    area, aa, ab, bb = fan.sum(axis=1), a * a, a * b, b * b

    def moment(terms: np.ndarray, order: int) -> np.ndarray:
        return _without_rounding_error((fan * terms).sum(axis=1) / area ** (1 + order / 2))

    c11 = moment((a * a.conj() + a * b.conj() + b * b.conj()).real, 2) / 6
    c20 = moment(aa + ab + bb, 2) / 6
    c30 = moment((a + b) * (aa + bb), 3) / 10
    c12 = moment((3 * aa + 2 * ab + bb) * a.conj() + (aa + 2 * ab + 3 * bb) * b.conj(), 3).conj() / 30
    skew = c30 * c12**3
    hu = [c11, abs(c20) ** 2, abs(c30) ** 2, abs(c12) ** 2, skew.real, (c20 * c12**2).real, skew.imag]
    return area, hu, np.where(abs(c20) > LEAST_ELONGATION * c11, np.angle(c20) / 2, np.nan)


def _without_rounding_error(values: np.ndarray) -> np.ndarray:
    """Set to 0 the values that symmetry cancels, of which only rounding error is left."""
    return values * (abs(values) > 1e-10)


def _smooth_contours(outlines: np.ndarray, mpp: float, smoothing_um: float) -> np.ndarray:
    """Contours of shape (nucleus, point) that turn from x towards y, without ripples shorter than `smoothing_um`."""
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
    """The signed area of the triangle between the origin and each side, from a point to the following one."""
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
    return np.interp(apart + np.arange(CONTOUR_POINTS) / CONTOUR_POINTS, places, closed.ravel())


def measure_texture(nuclei: Nuclei, slide: Slide, texture_mpp: float) -> Samples:
    """Haralick's statistics of each nucleus. They are NaN if the slide's pixels are coarser than `texture_mpp`."""
    values = np.full((len(TEXTURE_QUANTITIES), len(nuclei)), np.nan)
    step = texture_mpp / nuclei.mpp
    if abs(round(step) / step - 1) <= NEAR_WHOLE:
        step = round(step)
    if step >= 1:
        bounds = shapely.bounds(nuclei.outlines) / step
        for near in pd.DataFrame(bounds[:, :2] // BLOCK).groupby([0, 1]).indices.values():
            box = Box.around((*bounds[near, :2].min(axis=0), *bounds[near, 2:].max(axis=0)))
            # The spare column and row keep a pixel's neighbours from wrapping round.
            window = Window(0, 0, 0, 0, step).part(box.x, box.y, box.width + 1, box.height + 1)
            values[:, near] = _texture_in_window(slide.read_window(window), window, nuclei.outlines[near])
    return dict(zip(TEXTURE_QUANTITIES, values, strict=True))


def texture_features(samples: Samples) -> Features:
    """The 26 features of the texture family."""
    return summarise(samples, TEXTURE_QUANTITIES, ("mean", "sd"))


def _texture_in_window(rgb: np.ndarray, window: Window, outlines: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).ravel() // (256 // GREY_LEVELS)
    painted = np.append(PolygonPainter(outlines).paint(window), np.int32(0))
    inside = np.flatnonzero(painted)
    owner = painted[inside]
    pairs = []
    for offset in (1, window.width - 1, window.width, window.width + 1):
        pixels = inside[painted[inside + offset] == owner]
        pairs.append((painted[pixels] - 1, grey[pixels], grey[pixels + offset]))
    owner, first, second = map(np.concatenate, zip(*pairs, strict=True))
    return haralick_statistics(owner, first, second, len(outlines), GREY_LEVELS)
