"""The shape and the texture of each nucleus."""

from functools import cache

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy import fft, sparse
from scipy.special import entr

from lobule.analyses.morphometry.nuclei import Features, Nuclei, Samples, first_largest, summarised
from lobule.annotations.geometry import PolygonPainter
from lobule.evaluation.metrics import ratio
from lobule.frame import Box, Window
from lobule.slides import Slide

# Outlines as smooth, evenly spaced contours: complex numbers x + iy, in microns from the centroid.
#
# A mask's outline is a staircase, a quarter longer than the nucleus's edge at any resolution. Smoothing at a
# fixed length makes it measure as a drawn outline does.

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


# The shape family: 25 values for each nucleus, and the direction of its long axis.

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
# Axes that differ by less than this share point nowhere.
ROUND = 1e-4
BATCH = 512


def measure_shapes(nuclei: Nuclei, smoothing_um: float) -> tuple[Samples, np.ndarray]:
    """The values, and each long axis in radians. Both are NaN for a nucleus that the image's edge cuts."""
    values = np.full((len(SHAPE_QUANTITIES) + 1, len(nuclei)), np.nan)
    whole = np.flatnonzero(~nuclei.cut)
    for start in range(0, len(whole), BATCH):
        batch = whole[start : start + BATCH]
        values[:, batch] = _values(smooth_contours(nuclei.outlines[batch], nuclei.mpp, smoothing_um))
    return dict(zip(SHAPE_QUANTITIES, values[:-1], strict=True)), values[-1]


def shape_features(samples: Samples) -> Features:
    return summarised(samples, SHAPE_QUANTITIES, ("mean", "sd", "median", "min_max"))


def _values(contours: np.ndarray) -> list[np.ndarray]:
    radii = np.abs(contours)
    longest = radii.max(axis=1)
    variance = radii.var(axis=1, ddof=1) / longest**2
    bumps = radii - (np.roll(radii, 1, axis=1) + np.roll(radii, -1, axis=1)) / 2
    strides = np.arange(1, POINTS // 2 + 1)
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
        *_unless_cancelled(spectrum[:, HARMONICS].T / spectrum[:, 1]),
        axis,
    ]


def _moments(a: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Area, Hu's invariants and long axis of the filled contour, from complex moments of its fan of triangles."""
    b = np.roll(a, -1, axis=1)
    fan = fan_areas(a, b)
    area, aa, ab, bb = fan.sum(axis=1), a * a, a * b, b * b

    def moment(terms: np.ndarray, order: int) -> np.ndarray:
        return _unless_cancelled((fan * terms).sum(axis=1) / area ** (1 + order / 2))

    c11 = moment((a * a.conj() + a * b.conj() + b * b.conj()).real, 2) / 6
    c20 = moment(aa + ab + bb, 2) / 6
    c30 = moment((a + b) * (aa + bb), 3) / 10
    c12 = moment((3 * aa + 2 * ab + bb) * a.conj() + (aa + 2 * ab + 3 * bb) * b.conj(), 3).conj() / 30
    skew = c30 * c12**3
    hu = [c11, abs(c20) ** 2, abs(c30) ** 2, abs(c12) ** 2, skew.real, (c20 * c12**2).real, skew.imag]
    return area, hu, np.where(abs(c20) > ROUND * c11, np.angle(c20) / 2, np.nan)


def _unless_cancelled(values: np.ndarray) -> np.ndarray:
    """What symmetry cancels is 0, and not the rounding that is left."""
    return values * (abs(values) > 1e-10)


# Haralick's 13 statistics of many symmetric co-occurrence matrices at once.

NAMES = (
    *("contrast_energy", "contrast_inverse_moment", "contrast_average", "contrast_variance"),
    *("contrast_entropy", "intensity_average", "intensity_variance", "intensity_entropy"),
    *("entropy", "energy", "correlation", "information_1", "information_2"),
)
MATRICES_AT_ONCE = 256


def pair_statistics(
    owner: np.ndarray, first: np.ndarray, second: np.ndarray, owners: int, levels: int, circular: bool = False
) -> np.ndarray:
    """(statistics, owners), from the two levels of each owner's pairs. NaN for an owner of none."""
    cells = levels**2
    keys = np.sort((owner.astype(np.int64) * levels + first) * levels + second)
    found = np.empty((len(NAMES), owners))
    for start in range(0, owners, MATRICES_AT_ONCE):
        stop = min(start + MATRICES_AT_ONCE, owners)
        batch = keys[slice(*np.searchsorted(keys, [start * cells, stop * cells]))] - start * cells
        counts = np.bincount(batch, minlength=(stop - start) * cells).reshape(-1, levels, levels)
        found[:, start:stop] = _statistics(counts + counts.swapaxes(1, 2), circular)
    return found


def _statistics(counts: np.ndarray, circular: bool) -> np.ndarray:
    levels, totals = counts.shape[1], counts.sum(axis=(1, 2))
    # Most cells of a nucleus's matrix are empty.
    matrix = sparse.csr_array(counts.reshape(len(counts), -1) / np.maximum(totals, 1)[:, None])
    contrast, intensity, single = (
        _Distribution((matrix @ projection).toarray(), step)
        for projection, step in _projections(levels, circular)
    )
    entropy = sparse.csr_array((entr(matrix.data), matrix.indices, matrix.indptr), matrix.shape).sum(axis=1)
    shared = np.maximum(2 * single.entropy - entropy, 0)
    varies = (single.shares > 0).sum(axis=1) > 1
    found = [
        contrast.shares @ contrast.values**2,
        contrast.shares @ (1 / (1 + contrast.values**2)),
        *(contrast.mean, contrast.variance, contrast.entropy),
        *(intensity.mean, intensity.variance, intensity.entropy),
        entropy,
        matrix.power(2).sum(axis=1),
        # The variance of (i + j) / 2 is half that of i plus half the covariance.
        ratio(2 * intensity.variance - single.variance, single.variance * varies),
        ratio(-shared, single.entropy * varies),
        np.sqrt(-np.expm1(-2 * shared)),
    ]
    return np.where(totals > 0, found, np.nan)


class _Distribution:
    def __init__(self, shares: np.ndarray, step: float) -> None:
        self.shares, self.values = shares, step * np.arange(shares.shape[1])
        self.mean = shares @ self.values
        self.variance = (shares * (self.values - self.mean[:, None]) ** 2).sum(axis=1)
        self.entropy = entr(shares).sum(axis=1)


@cache
def _projections(levels: int, circular: bool) -> list[tuple[sparse.csr_array, float]]:
    """From a matrix's cells to |i - j|, (i + j) / 2 and i, each with the step between its values."""
    cells = np.arange(levels**2)
    i, j = np.divmod(cells, levels)
    apart = np.minimum(abs(i - j), levels - abs(i - j)) if circular else abs(i - j)
    return [
        (sparse.csr_array((np.ones(len(cells)), (cells, target))), step)
        for target, step in ((apart, 1), (i + j, 0.5), (i, 1))
    ]


# The texture family: a matrix of neighbouring grey levels inside each nucleus.

TEXTURE_QUANTITIES = tuple(f"texture_{name}" for name in NAMES)
LEVELS = 32
BLOCK = 512
# Interpolating blurs, so a scale this near to a whole number of the slide's pixels is taken to be it.
NEAR_WHOLE = 0.1


def measure_texture(nuclei: Nuclei, slide: Slide, texture_mpp: float) -> Samples:
    """NaN on a slide whose pixels are too coarse to hold texture of this scale."""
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
            values[:, near] = _within(slide.read_window(window), window, nuclei.outlines[near])
    return dict(zip(TEXTURE_QUANTITIES, values, strict=True))


def texture_features(samples: Samples) -> Features:
    return summarised(samples, TEXTURE_QUANTITIES, ("mean", "sd"))


def _within(rgb: np.ndarray, window: Window, outlines: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).ravel() // (256 // LEVELS)
    painted = np.append(PolygonPainter(outlines).paint(window), np.int32(0))
    inside = np.flatnonzero(painted)
    owner = painted[inside]
    pairs = []
    for offset in (1, window.width - 1, window.width, window.width + 1):
        pixels = inside[painted[inside + offset] == owner]
        pairs.append((painted[pixels] - 1, grey[pixels], grey[pixels + offset]))
    owner, first, second = map(np.concatenate, zip(*pairs, strict=True))
    return pair_statistics(owner, first, second, len(outlines), LEVELS)
