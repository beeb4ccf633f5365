"""The global graph family: how evenly nuclei are spread."""

import numpy as np

from lobule.analyses.morphometry.contours import fan_areas
from lobule.analyses.morphometry.nuclei import REGIONS_APART_UM, TIE_UM, Nuclei
from lobule.analyses.morphometry.summaries import SPREAD, Features, Samples, statistic, summarised
from lobule.analyses.morphometry.tessellation import Tessellation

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


def measure_graph(nuclei: Nuclei) -> Samples:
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
    areas = samples["graph_voronoi_area"]
    return {
        **summarised(samples, TESSELLATED, SPREAD),
        "graph_total_area": float(areas.sum()) if len(areas) else np.nan,
        "graph_nuclei": len(samples["graph_nearest_3"]),
        "graph_density": 1e6 / statistic("mean", areas),
        **summarised(samples, [*NEAREST, *WITHIN], ("mean", "sd", "disorder")),
    }


def _chords(parts: Tessellation) -> np.ndarray:
    cell, first = np.append(parts.cell, -1), np.arange(len(parts.cell))
    chords, apart = [np.empty(0)], 1
    while len(first := first[cell[first + apart] == cell[first]]):
        chords.append(np.abs(parts.corners[first + apart] - parts.corners[first]))
        apart += 1
    return np.concatenate(chords)
