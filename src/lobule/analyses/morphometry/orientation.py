"""The orientation family (CORE): how the long axes of joined nuclei differ, cluster by cluster."""

import numpy as np

from lobule.analyses.morphometry.cluster_graph import Clusters
from lobule.analyses.morphometry.cooccurrence import NAMES, pair_statistics
from lobule.analyses.morphometry.summaries import Features, Samples, summarised

QUANTITIES = tuple(f"orientation_{name}" for name in NAMES)
BINS = 18


def measure_orientation(clusters: Clusters, axes: np.ndarray) -> Samples:
    """For each nucleus, its cluster's statistics."""
    bins = _bins(clusters.of_nucleus, axes)
    first, second = clusters.edges[np.isfinite(axes[clusters.edges]).all(axis=1)].T
    joined, owner = np.unique(clusters.of_nucleus[first], return_inverse=True)
    values = np.full((len(NAMES), len(clusters.sizes)), np.nan)
    values[:, joined] = pair_statistics(owner, bins[first], bins[second], len(joined), BINS, circular=True)
    return dict(zip(QUANTITIES, values[:, clusters.of_nucleus], strict=True))


def orientation_features(samples: Samples) -> Features:
    return summarised(samples, QUANTITIES, ("mean", "sd", "range"))


def _bins(cluster: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The middle bin is on the cluster's mean axis, so how the section lay on the glass plays no part."""
    # Doubled, an axis and its opposite are one direction.
    doubled = np.nan_to_num(np.exp(2j * axes))
    mean = np.bincount(cluster, doubled.real) + 1j * np.bincount(cluster, doubled.imag)
    # Axes that cancel, as a chessboard's do, have no mean; any one of them will do.
    member = np.zeros(len(mean), complex)
    member[cluster[doubled != 0]] = doubled[doubled != 0]
    turned = np.angle(doubled * np.where(np.abs(mean) > 1e-6, mean, member)[cluster].conj())
    return (np.rint((turned * BINS / (2 * np.pi)).round(6)).astype(int) + BINS // 2) % BINS
