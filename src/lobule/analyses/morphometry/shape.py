"""The shape family: 25 values for each nucleus, and the direction of its long axis."""

import numpy as np
from scipy import fft

from lobule.analyses.morphometry.contours import POINTS, fan_areas, smooth_contours
from lobule.analyses.morphometry.nuclei import Nuclei
from lobule.analyses.morphometry.summaries import Features, Samples, summarised

HARMONICS = (-1, 2, -2, 3, -3, 4, -4, 5, -5, 6)
QUANTITIES = tuple(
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
    values = np.full((len(QUANTITIES) + 1, len(nuclei)), np.nan)
    whole = np.flatnonzero(~nuclei.cut)
    for start in range(0, len(whole), BATCH):
        batch = whole[start : start + BATCH]
        values[:, batch] = _values(smooth_contours(nuclei.outlines[batch], nuclei.mpp, smoothing_um))
    return dict(zip(QUANTITIES, values[:-1], strict=True)), values[-1]


def shape_features(samples: Samples) -> Features:
    return summarised(samples, QUANTITIES, ("mean", "sd", "median", "min_max"))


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
