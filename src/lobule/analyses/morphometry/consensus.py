"""Two groups of patients, found without their labels, and how stable they are."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list, linkage, to_tree
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import PCA

from lobule.analyses.morphometry import Distance
from lobule.tabular.ranked import scaled, scaling

RUNS, SHARE_DRAWN = 50, 0.8
FEWEST_PATIENTS, MOST_PATIENTS = 6, 2000


@dataclass(frozen=True)
class Consensus:
    cluster: pd.Series
    """1 or 2 for each patient; 1 is the larger."""
    matrix: np.ndarray
    """How often two patients fell together, of the times that both were drawn."""
    order: np.ndarray
    components: np.ndarray


def can_cluster(table: pd.DataFrame) -> bool:
    return FEWEST_PATIENTS <= len(table) <= MOST_PATIENTS and bool(
        np.isfinite(scaling(table.to_numpy())[1]).any()
    )


def consensus_clusters(table: pd.DataFrame, components: int, distance: Distance, seed: int) -> Consensus:
    values, count = table.to_numpy(float), len(table)
    projected = PCA(min(components, *values.shape), svd_solver="full").fit_transform(
        scaled(values, *scaling(values))
    )
    # Two numbers correlate by +1 or -1 and nothing between.
    pearson = distance == Distance.pearson and projected.shape[1] > 2
    apart = squareform(np.nan_to_num(pdist(projected, "correlation" if pearson else "euclidean"), nan=1.0))
    together, drawn = np.zeros((2, count, count))
    random = np.random.default_rng(seed)
    for _ in range(RUNS):
        some = random.choice(count, round(SHARE_DRAWN * count), replace=False)
        pairs = np.ix_(some, some)
        half = _halves(apart[pairs])[0]
        together[pairs] += half[:, None] == half
        drawn[pairs] += 1
    matrix = together / np.maximum(drawn, 1)
    half, order = _halves(1 - matrix)
    cluster = np.where(half == np.bincount(half).argmax(), 1, 2)
    return Consensus(pd.Series(cluster, table.index, name="cluster"), matrix, order, projected)


def _halves(apart: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tree = linkage(squareform(apart, checks=False), "average")
    # The root's two branches. `cut_tree` gives the same, but works through every other number of clusters first.
    root, order = to_tree(tree), leaves_list(tree)
    on_left = np.isin(np.arange(len(order)), order[: root.get_left().get_count()])
    return (on_left != on_left[0]).astype(int), order
