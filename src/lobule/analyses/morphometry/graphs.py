"""The families of features that describe how nuclei are arranged.

The global graph family measures how evenly nuclei are spread. The cell cluster graph family (CCG) joins nuclei that
are near each other. The orientation family (CORE) measures how the long axes of joined nuclei differ.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra, minimum_spanning_tree
from scipy.spatial import Delaunay, QhullError

from lobule.analyses.morphometry.appearance import fan_areas
from lobule.analyses.morphometry.nuclei import REGIONS_APART_UM, TIE_UM, Nuclei
from lobule.analyses.morphometry.summaries import (
    HARALICK_NAMES,
    SPREAD_STATISTICS,
    Features,
    Samples,
    first_largest,
    haralick_statistics,
    quotient,
    statistic,
    summarise,
)

TESSELLATED = tuple(
    f"graph_{name}"
    for name in (
        "voronoi_area",
        "voronoi_edge",
        "voronoi_chord",
        "delaunay_side",
        "delaunay_area",
        "tree_edge",
    )
)
NEAREST = {f"graph_nearest_{count}": count for count in (3, 5, 7)}
WITHIN = {f"graph_within_{um}um": um for um in (5, 10, 15, 20, 25)}
LANDMARKS = 128
PATHS_AT_ONCE = 4096
ORIENTATION_QUANTITIES = tuple(f"orientation_{name}" for name in HARALICK_NAMES)
ORIENTATION_BINS = 18


@dataclass(frozen=True)
class Tessellation:
    """The Delaunay triangles, Voronoi cells and spanning tree of a slide's nuclei, kept within their regions.

    Points are complex numbers, in microns.
    """

    triangles: np.ndarray
    """Triples of nuclei of one region, whose circumcentre also lies inside a region."""
    tree: np.ndarray
    """The edges of each region's minimum spanning tree, as pairs of nuclei."""
    cell: np.ndarray
    """The nucleus whose Voronoi cell each corner belongs to. A cell's corners are consecutive, and in order."""
    corners: np.ndarray
    following: np.ndarray

    @classmethod
    def of(cls, nuclei: Nuclei) -> "Tessellation":
        """Tessellate a slide's nuclei."""
        points = nuclei.centres_um @ [1, 1j]
        triangles, hull = _triangulated(nuclei.centres_um)
        centres = _circumcentres(points[triangles])
        shapely.prepare(nuclei.area)
        inside = shapely.intersects_xy(nuclei.area, centres.real / nuclei.mpp, centres.imag / nuclei.mpp)
        inside &= np.ptp(nuclei.region[triangles], axis=1) == 0
        closed = np.ones(len(points), bool)
        closed[hull] = closed[triangles[~inside]] = False

        cell, corners = triangles[closed[triangles]], np.repeat(centres, closed[triangles].sum(axis=1))
        order = np.lexsort((np.angle(corners - points[cell]), cell))
        cell, corners = cell[order], corners[order]
        # Four nuclei on one circle, as in a square lattice, give two triangles the same centre.
        distinct = np.abs(corners[_next_in_cell(cell)] - corners) > TIE_UM
        cell, corners = cell[distinct], corners[distinct]
        return cls(
            triangles[inside], _spanning_tree(nuclei, triangles), cell, corners, corners[_next_in_cell(cell)]
        )


def _triangulated(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        delaunay = Delaunay(centres - centres.mean(axis=0))
    except QhullError:  # under three nuclei, or all in a line
        return np.empty((0, 3), np.int32), np.empty((0, 2), np.int32)
    return delaunay.simplices, delaunay.convex_hull


def _circumcentres(triangles: np.ndarray) -> np.ndarray:
    b, c = (triangles[:, 1:] - triangles[:, :1]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        centres = triangles[:, 0] + (abs(b) ** 2 * c - abs(c) ** 2 * b) / (2j * (b.conj() * c).imag)
    # A flat triangle's centre is nowhere, and (-1, -1) is off every slide.
    return np.where(np.isfinite(centres), centres, -1 - 1j)


def _next_in_cell(cell: np.ndarray) -> np.ndarray:
    last = np.diff(cell, append=-1) != 0
    return np.where(last, np.searchsorted(cell, cell), np.arange(len(cell)) + 1)


def _spanning_tree(nuclei: Nuclei, triangles: np.ndarray) -> np.ndarray:
    sides = np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    sides = sides[nuclei.region[sides[:, 0]] == nuclei.region[sides[:, 1]]]
    graph = sparse.csr_array((np.ones(len(sides)), sides.T), shape=(len(nuclei),) * 2).tocoo()
    graph.data = nuclei.lengths(np.column_stack(graph.coords))
    return np.column_stack(minimum_spanning_tree(graph).nonzero())


def measure_graph(nuclei: Nuclei) -> Samples:
    """The sizes of a slide's Voronoi cells, triangles and tree edges, and each nucleus's neighbourhood."""
    parts, points = Tessellation.of(nuclei), nuclei.centres_um @ [1, 1j]
    fan = fan_areas(parts.corners - points[parts.cell], parts.following - points[parts.cell])
    triangles = points[parts.triangles]
    sides = np.roll(triangles, 1, axis=1) - triangles
    values = (
        np.bincount(parts.cell, fan)[np.unique(parts.cell)],
        np.abs(parts.following - parts.corners),
        _chords(parts),
        np.abs(sides).ravel(),
        np.abs(fan_areas(sides[:, 0], sides[:, 1])),
        nuclei.lengths(parts.tree),
    )
    tree = nuclei.tree
    nearest = tree.query(tree.data, max(NEAREST.values()) + 1, distance_upper_bound=REGIONS_APART_UM)[0]
    return {
        **dict(zip(TESSELLATED, values, strict=True)),
        **{name: nearest[:, 1 : count + 1].mean(axis=1) for name, count in NEAREST.items()},
        **{
            name: tree.query_ball_point(tree.data, um + TIE_UM, return_length=True) - 1
            for name, um in WITHIN.items()
        },
    }


def graph_features(samples: Samples) -> Features:
    """The 51 features of the global graph family."""
    areas = samples["graph_voronoi_area"]
    return {
        **summarise(samples, TESSELLATED, SPREAD_STATISTICS),
        "graph_total_area": float(areas.sum()) if len(areas) else np.nan,
        "graph_nuclei": len(samples["graph_nearest_3"]),
        "graph_density": 1e6 / statistic("mean", areas),
        **summarise(samples, [*NEAREST, *WITHIN], ("mean", "sd", "disorder")),
    }


def _chords(parts: Tessellation) -> np.ndarray:
    cell, first = np.append(parts.cell, -1), np.arange(len(parts.cell))
    chords, apart = [np.empty(0)], 1
    while len(first := first[cell[first + apart] == cell[first]]):
        chords.append(np.abs(parts.corners[first + apart] - parts.corners[first]))
        apart += 1
    return np.concatenate(chords)


@dataclass(frozen=True)
class ClusterGraph:
    """The graph that joins nuclei which are near each other. `of_nucleus` has each nucleus's cluster."""

    edges: np.ndarray
    lengths: np.ndarray
    graph: sparse.csr_array
    of_nucleus: np.ndarray
    sizes: np.ndarray
    """A nucleus that is alone has a cluster of size 1."""

    @classmethod
    def of(cls, nuclei: Nuclei, link_um: float) -> "ClusterGraph":
        """Join the nuclei that are less than `link_um` apart."""
        edges = nuclei.tree.query_pairs(link_um - TIE_UM, output_type="ndarray").astype(np.int32)
        lengths = nuclei.lengths(edges)
        one_way = sparse.csr_array((lengths, edges.T), shape=(len(nuclei),) * 2)
        of_nucleus = connected_components(one_way, directed=False)[1]
        return cls(edges, lengths, one_way + one_way.T, of_nucleus, np.bincount(of_nucleus))


def measure_clusters(nuclei: Nuclei, clusters: ClusterGraph) -> Samples:
    """The sizes, edges and path lengths of a slide's clusters."""
    longest, longest_90, total = _path_lengths(clusters.graph, clusters.of_nucleus, nuclei.centres_um)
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
    """The 25 features of the cell cluster graph family."""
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
    lengths = summarise(samples, ["cluster_edge_length"], ("mean", "sd", "skewness", "kurtosis"))
    return {f"cluster_{name}": float(value) for name, value in found.items()} | lengths


def _path_lengths(graph: sparse.csr_array, cluster: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Three rows with a value per nucleus: its longest shortest path, the same of its nearest 90%, and their sum.

    All three are 0 for a nucleus that is alone.

    A sheet of 100,000 nuclei has 10^10 paths. To keep time linear, each cluster gets landmarks, each as far as
    possible from those before it, and a landmark stands for the nuclei nearest to it. In a cluster of up to
    LANDMARKS nuclei every nucleus is a landmark, and the result is exact.
    """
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
    for start in range(0, len(cluster), PATHS_AT_ONCE):
        batch = slice(start, start + PATHS_AT_ONCE)
        lengths, weights = np.ascontiguousarray(distances[:, batch].T), stands_for[cluster[batch]]
        rows = np.arange(len(lengths))
        weights[rows, nearest[batch]] -= 1
        order = lengths.argsort(axis=1)
        passed = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
        found[1, batch] = lengths[rows, order[rows, (10 * passed >= 9 * passed[:, -1:]).argmax(axis=1)]]
        found[2, batch] = (lengths * weights).sum(axis=1)
    return found


def measure_orientation(clusters: ClusterGraph, axes: np.ndarray) -> Samples:
    """Measure how well neighbouring nuclei line up within each cluster.

    The measures are Haralick's statistics of neighbours' long axes. Each nucleus gets its cluster's values.
    """
    bins = _orientation_bins(clusters.of_nucleus, axes)
    first, second = clusters.edges[np.isfinite(axes[clusters.edges]).all(axis=1)].T
    joined, owner = np.unique(clusters.of_nucleus[first], return_inverse=True)
    values = np.full((len(HARALICK_NAMES), len(clusters.sizes)), np.nan)
    values[:, joined] = haralick_statistics(
        owner, bins[first], bins[second], len(joined), ORIENTATION_BINS, circular=True
    )
    return dict(zip(ORIENTATION_QUANTITIES, values[:, clusters.of_nucleus], strict=True))


def orientation_features(samples: Samples) -> Features:
    """The 39 features of the orientation family."""
    return summarise(samples, ORIENTATION_QUANTITIES, ("mean", "sd", "range"))


def _orientation_bins(cluster: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Bin each long axis relative to its cluster's mean axis, so that turning the slide changes nothing."""
    # Doubled, an axis and its opposite are one direction.
    doubled = np.nan_to_num(np.exp(2j * axes))
    mean = np.bincount(cluster, doubled.real) + 1j * np.bincount(cluster, doubled.imag)
    # Axes that cancel, as a chessboard's do, have no mean; any one of them will do.
    member = np.zeros(len(mean), complex)
    member[cluster[doubled != 0]] = doubled[doubled != 0]
    turned = np.angle(doubled * np.where(np.abs(mean) > 1e-6, mean, member)[cluster].conj())
    return (
        np.rint((turned * ORIENTATION_BINS / (2 * np.pi)).round(6)).astype(int) + ORIENTATION_BINS // 2
    ) % ORIENTATION_BINS
