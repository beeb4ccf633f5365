"""The cell cluster graph family (CCG): nuclei are joined when they are near."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lobule.analyses.morphometry.nuclei import TIE_UM, Nuclei
from lobule.analyses.morphometry.paths import path_lengths
from lobule.analyses.morphometry.summaries import Features, Samples, quotient, statistic, summarised


@dataclass(frozen=True)
class Clusters:
    edges: np.ndarray
    lengths: np.ndarray
    graph: sparse.csr_array
    of_nucleus: np.ndarray
    sizes: np.ndarray
    """A nucleus that is alone has a cluster of size 1."""

    @classmethod
    def of(cls, nuclei: Nuclei, link_um: float) -> "Clusters":
        edges = nuclei.tree.query_pairs(link_um - TIE_UM, output_type="ndarray").astype(np.int32)
        lengths = nuclei.lengths(edges)
        one_way = sparse.csr_array((lengths, edges.T), shape=(len(nuclei),) * 2)
        of_nucleus = connected_components(one_way, directed=False)[1]
        return cls(edges, lengths, one_way + one_way.T, of_nucleus, np.bincount(of_nucleus))


def measure_clusters(nuclei: Nuclei, clusters: Clusters) -> Samples:
    longest, longest_90, total = path_lengths(clusters.graph, clusters.of_nucleus, nuclei.centres_um)
    return {
        "cluster_edge_length": clusters.lengths,
        "cluster_size": clusters.sizes,
        "cluster_edges": np.bincount(
            clusters.of_nucleus[clusters.edges[:, 0]], minlength=len(clusters.sizes)
        ),
        "degree": np.bincount(clusters.edges.ravel(), minlength=len(nuclei)),
        "eccentricity": longest,
        "eccentricity_90": longest_90,
        "path_total": total,
    }


def cluster_features(samples: Samples) -> Features:
    degree, sizes, edges = samples["degree"], samples["cluster_size"].astype(float), samples["cluster_edges"]
    count, joined, several = len(degree), degree > 0, sizes > 1
    found = {"edges": edges.sum(), "degree_mean": statistic("mean", degree)}
    for suffix in ("", "_90"):
        eccentricity = samples[f"eccentricity{suffix}"]
        found[f"eccentricity{suffix}_mean"] = statistic("mean", eccentricity)
        found[f"diameter{suffix}"] = statistic("max", eccentricity[joined])
        found[f"radius{suffix}"] = statistic("min", eccentricity[joined])
    # Summed over a cluster's nuclei, the share of its possible edges that it has.
    filled = (2 * edges[several] / (sizes[several] - 1)).sum()
    found |= {
        "path_length_mean": quotient(samples["path_total"].sum(), (sizes * (sizes - 1)).sum()),
        "clustering_c": quotient(filled, count),
        "clustering_d": quotient((2 * (sizes + edges) / (sizes + 1)).sum(), count),
        "clustering_e": quotient(filled, joined.sum()),
        "count": several.sum(),
        "giant_ratio": quotient(statistic("max", sizes), count),
        "size_mean": statistic("mean", sizes[several]),
    }
    central = joined & (samples["eccentricity"] <= found["radius"] + TIE_UM)
    for name, members in {"isolated": ~joined, "end": degree == 1, "central": central}.items():
        found |= {f"{name}_nuclei": members.sum(), f"{name}_share": statistic("mean", members)}
    lengths = summarised(samples, ["cluster_edge_length"], ("mean", "sd", "skewness", "kurtosis"))
    return {f"cluster_{name}": float(value) for name, value in found.items()} | lengths
