"""Consensus clustering: two groups of patients that are found without their labels, and how stable they are."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage, to_tree
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import PCA

from lobule.analyses.morphometry import Distance, MorphometrySettings
from lobule.analyses.morphometry.contrasts import higher_risk
from lobule.analyses.morphometry.report import contrast_title, stack_contrasts
from lobule.analyses.statistics import rank_test
from lobule.report.document import Section, new_figure
from lobule.tabular.ranked import scaled, scaling

RUNS, SHARE_DRAWN = 50, 0.8
FEWEST_PATIENTS, MOST_PATIENTS = 6, 2000
CLUSTERED_CONTRASTS = ("high_vs_low", "high_vs_intermediate", "intermediate_vs_low")
GROUP_COLOURS = {"low": "C0", "intermediate": "C1", "high": "C3", "no": "C0", "yes": "C3"}


@dataclass(frozen=True)
class ConsensusClusters:
    """Two clusters of patients. `order` sorts `matrix` for display, and `components` are the PCA scores."""

    cluster: pd.Series
    """1 or 2 for each patient; 1 is the larger."""
    matrix: np.ndarray
    """How often two patients fell together, of the times that both were drawn."""
    order: np.ndarray
    components: np.ndarray


def can_cluster(table: pd.DataFrame) -> bool:
    """Whether the number of patients is within the limits, and any feature varies among them."""
    return FEWEST_PATIENTS <= len(table) <= MOST_PATIENTS and bool(
        np.isfinite(scaling(table.to_numpy())[1]).any()
    )


def consensus_clusters(
    table: pd.DataFrame, components: int, distance: Distance, seed: int
) -> ConsensusClusters:
    """Cluster patients in two, by how often they fall together when random subsets are clustered.

    Args:
        table: A row per patient and a column per feature.
        components: How many principal components of the scaled features to cluster on.
        distance: The distance between two patients' components.
        seed: The random seed of the subsets.
    """
    values, count = table.to_numpy(float), len(table)
    projected = PCA(min(components, *values.shape), svd_solver="full").fit_transform(
        scaled(values, *scaling(values))
    )
    # Two numbers correlate by +1 or -1 and nothing between.
    pearson = distance == Distance.pearson and projected.shape[1] > 2
    apart = squareform(np.nan_to_num(pdist(projected, "correlation" if pearson else "euclidean"), nan=1.0))
    if pearson:  # Ward's linkage needs Euclidean distances, and the root of 1 - r is one.
        apart = np.sqrt(apart.clip(0))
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
    return ConsensusClusters(pd.Series(cluster, table.index, name="cluster"), matrix, order, projected)


def _halves(apart: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut a matrix of distances into two clusters. Returns 0 or 1 for each patient, and the dendrogram's order."""
    # Average linkage would usually cut off an outlier or two, and leave everyone else together.
    tree = linkage(squareform(apart, checks=False), "ward")
    # The root's two branches. `cut_tree` gives the same, but works through every other number of clusters first.
    root, order = to_tree(tree), leaves_list(tree)
    on_left = np.isin(np.arange(len(order)), order[: root.get_left().get_count()])
    return (on_left != on_left[0]).astype(int), order


def cluster_section(features: pd.DataFrame, risks: pd.DataFrame, settings: MorphometrySettings) -> Section:
    """The report's section on clusters, among all patients and within each pair of risk groups."""
    groups = {"all": risks.index} | {
        name: higher_risk(risks["risk"], name).index for name in CLUSTERED_CONTRASTS
    }
    section = Section(
        "Clusters, without the labels",
        f"Consensus clustering in two with Ward's linkage, on the first {settings.components} principal components "
        "of all the features. p is the rank-sum test of the score between the clusters.",
    )
    counts, members = {}, {}
    for name, patients in groups.items():
        known = risks.loc[patients]
        if can_cluster(features.loc[patients]) and (name == "all" or known["risk"].nunique() == 2):
            found = consensus_clusters(
                features.loc[patients], settings.components, settings.distance, settings.seed
            )
            p = rank_test([scores.to_numpy() for _, scores in known["score"].groupby(found.cluster)])
            counts[name] = (
                pd.crosstab(found.cluster, known["risk"], dropna=False).rename(columns=str).assign(p=p)
            )
            members[name] = found.cluster
            section.figures[f"clusters_{name}"] = consensus_figure(contrast_title(name), found, known["risk"])
    if counts:
        section.tables = {
            "cluster_counts": stack_contrasts(counts),
            "clusters": pd.DataFrame(members, dtype="Int64").reset_index(),
        }
        section.shown = {"clusters": pd.DataFrame()}
    else:
        section.text = "Clustering needs 6 to 2,000 patients whose features differ."
    return section


def consensus_figure(title: str, found: ConsensusClusters, groups: pd.Series) -> Figure:
    """The patients in their first two components, beside the consensus matrix.

    `groups` is categorical, and has the patients whose group is known.
    """
    figure, (plane, matrix) = new_figure(columns=2)
    known = groups.astype(object).reindex(found.cluster.index).fillna("unknown")
    points = np.pad(found.components, ((0, 0), (0, 1)))
    for group in [*groups.cat.categories, "unknown"]:
        for cluster, marker in ((1, "o"), (2, "^")):
            if (members := ((known == group) & (found.cluster == cluster)).to_numpy()).any():
                colour, label = GROUP_COLOURS.get(group, "0.6"), f"{group}, cluster {cluster}"
                plane.scatter(*points[members, :2].T, color=colour, marker=marker, label=label)
    plane.set(xlabel="Component 1", ylabel="Component 2", title=title)
    figure.legend(loc="outside left center", fontsize="small", frameon=False)
    shown = matrix.imshow(found.matrix[np.ix_(found.order, found.order)], vmin=0, vmax=1, cmap="Blues")
    colours = [GROUP_COLOURS.get(group, "0.6") for group in known.iloc[found.order]]
    end, top = len(known) - 0.5, -0.5 - 0.05 * len(known)
    matrix.imshow(to_rgba_array(colours)[None], extent=(-0.5, end, -0.5, top), interpolation="nearest")
    matrix.set(xticks=[], yticks=[], xlabel="Patients", ylim=(end, top))
    figure.colorbar(shown, label="Share of runs together")
    return figure
