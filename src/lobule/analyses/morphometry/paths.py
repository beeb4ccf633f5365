"""Shortest paths within clusters, in time that grows in step with the number of nuclei.

All pairs of a sheet of 100,000 nuclei would be 10^10 paths. So each cluster has landmarks, each as far as
can be from those before it, and a landmark stands for the nuclei nearest to it. In a cluster of up to
LANDMARKS nuclei every nucleus is one, and the result is exact.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from lobule.analyses.morphometry.summaries import first_largest

LANDMARKS = 128
BATCH = 4096


def path_lengths(graph: sparse.csr_array, cluster: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Rows of each nucleus's longest path, the longest of its shortest 90%, and their sum; 0 if it is alone."""
    found, sizes = np.zeros((3, len(cluster))), np.bincount(cluster)
    # Clusters of like size go together, or the many small ones would pay for the landmarks of the largest.
    band = np.ceil(np.log2(np.minimum(sizes, LANDMARKS)))[cluster]
    order = np.argsort(cluster, kind="stable")
    for each in np.unique(band[band > 0]):
        nodes = order[band[order] == each]
        renumbered = np.unique(cluster[nodes], return_inverse=True)[1]
        found[:, nodes] = _from_landmarks(graph[nodes][:, nodes], renumbered, centres[nodes])
    return found


def _from_landmarks(graph: sparse.csr_array, cluster: np.ndarray, centres: np.ndarray) -> np.ndarray:
    sizes = np.bincount(cluster)
    starts, rounds = np.cumsum(sizes) - sizes, min(LANDMARKS, sizes.max())
    middles = np.add.reduceat(centres, starts) / sizes[:, None]
    remoteness = np.linalg.norm(centres - middles[cluster], axis=1)
    distances = np.empty((rounds, len(cluster)), np.float32)
    gap, nearest = np.full(len(cluster), np.inf), np.zeros(len(cluster), int)
    found = np.zeros((3, len(cluster)))
    for landmark in range(rounds):
        # Clusters don't meet, so one search serves a landmark in each.
        reach = dijkstra(graph, indices=first_largest(remoteness, cluster, starts), min_only=True)
        distances[landmark], found[0] = reach, np.maximum(found[0], reach)
        nearest[reach < gap - 1e-6] = landmark
        remoteness = gap = np.minimum(gap, reach)

    stands_for = np.bincount(cluster * rounds + nearest, minlength=len(sizes) * rounds).reshape(-1, rounds)
    for start in range(0, len(cluster), BATCH):
        batch = slice(start, start + BATCH)
        lengths, weights = np.ascontiguousarray(distances[:, batch].T), stands_for[cluster[batch]]
        rows = np.arange(len(lengths))
        weights[rows, nearest[batch]] -= 1
        order = lengths.argsort(axis=1)
        passed = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
        found[1, batch] = lengths[rows, order[rows, (10 * passed >= 9 * passed[:, -1:]).argmax(axis=1)]]
        found[2, batch] = (lengths * weights).sum(axis=1)
    return found
