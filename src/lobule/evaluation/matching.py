"""Pairing true and predicted points."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

# The radius is inclusive, also after microns have been turned into pixels.
ROUNDING = 1e-9


def match_points(true: np.ndarray, predicted: np.ndarray, radius: float) -> np.ndarray:
    """The largest one-to-one matching within `radius`: each true point's prediction, or -1.

    Pairing the nearest first would be simpler, and would miss matches in crowds.
    """
    near = KDTree(true).sparse_distance_matrix(
        KDTree(predicted), radius * (1 + ROUNDING), output_type="ndarray"
    )
    pairs = near["i"].astype(np.int32), near["j"].astype(np.int32)
    graph = sparse.csr_array((np.ones(len(near)), pairs), shape=(len(true), len(predicted)))
    return maximum_bipartite_matching(graph, perm_type="column")
