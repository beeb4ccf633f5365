"""Outlines to train on, from a model's outlines and the points at which a pathologist marked each cell."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table

# Radii in microns: of the smallest and the largest nucleus, and of the doubt round one that the model missed.
SMALLEST_UM, LARGEST_UM, DOUBT_UM = 1.5, 12.0, 3.5
# A nucleus is nearly convex, so an outline that fills less of its hull has missed part of one.
LEAST_SOLIDITY = 0.8
# An outline without a point is a speck, and so background, up to this area.
SPECK_UM2 = 8.0


def outlines_from_points(outlines: np.ndarray, points: np.ndarray, mpp: float) -> pd.DataFrame:
    """A nucleus for each point, and `ignore` wherever the model and the points disagree.

    A point's nucleus is the hull of the outlines that touch it, as far as it is the nearest point.
    """
    points = shapely.get_parts(shapely.union_all(points))
    spots, reaches = (
        shapely.buffer(points, radius / mpp, quad_segs=4) for radius in (SMALLEST_UM, LARGEST_UM)
    )
    everything = shapely.union_all(reaches)
    cells = shapely.get_parts(
        shapely.voronoi_polygons(shapely.multipoints(points), extend_to=everything, ordered=True)
    )
    reaches = shapely.intersection(reaches, cells) if len(points) > 1 else reaches
    tree = shapely.STRtree(outlines)
    found = shapely.intersection(
        [shapely.union_all(outlines[tree.query(spot, "intersects")]) for spot in spots], reaches
    )
    nuclei = shapely.intersection(shapely.convex_hull(shapely.union(found, spots)), reaches)
    doubtful = nuclei[shapely.area(found) < LEAST_SOLIDITY * shapely.area(nuclei)]
    marked = shapely.union_all(nuclei)
    # The pathologists passed over some faint nuclei, so an outline without a point is not called background.
    unmarked = shapely.get_parts(shapely.union_all(outlines) - marked.buffer(0.5))
    unmarked = shapely.buffer(unmarked[shapely.area(unmarked) > SPECK_UM2 / mpp**2], 1, quad_segs=2)
    ignored = shapely.get_parts(
        shapely.union_all([*unmarked, *shapely.buffer(doubtful, DOUBT_UM / mpp)]) - marked
    )
    ignored = ignored[shapely.area(ignored) > 1]
    return shape_table(
        [*nuclei, *ignored], ["nucleus"] * len(nuclei) + ["ignore"] * len(ignored), origin="predicted"
    )
