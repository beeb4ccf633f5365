"""What each family measures, drawn on a patch of a slide."""

from collections.abc import Iterable

import cv2
import numpy as np
import shapely
from matplotlib import colormaps

from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.cluster_graph import Clusters
from lobule.analyses.morphometry.nuclei import Nuclei, find_nuclei
from lobule.analyses.morphometry.shape import measure_shapes
from lobule.analyses.morphometry.tessellation import Tessellation
from lobule.analyses.morphometry.texture import measure_texture
from lobule.cohort.cases import Case
from lobule.frame import Window
from lobule.palette import colour_of

SIDE_UM, SIDE = 140, 560
SUBPIXEL_BITS = 4
AXIS_UM = 4
ENTROPY_SHOWN = (2.0, 5.0)


def feature_maps(case: Case, settings: MorphometrySettings, title: str) -> list[tuple[str, np.ndarray]]:
    """Of the most crowded patch."""
    every = find_nuclei(case, settings)[0]
    some = every.tree.data[:: len(every) // 1000 + 1]
    middle = some[every.tree.query_ball_point(some, SIDE_UM / 2, return_length=True).argmax(), :2] / every.mpp
    side = min(SIDE_UM / every.mpp, case.extent.width, case.extent.height)
    corner = np.clip(middle - side / 2, case.extent.corners[:2], np.subtract(case.extent.corners[2:], side))
    window = Window(corner[0], corner[1], SIDE, SIDE, side / SIDE)
    near = shapely.box(*window.padded(SIDE // 2).corners)
    nuclei = Nuclei.within(every.outlines, every.area & near, shapely.box(*case.extent.corners), every.mpp)
    patch = case.slide.read_window(window)

    def pixels(points_um: np.ndarray) -> np.ndarray:
        places = np.stack([points_um.real, points_um.imag], axis=-1) / nuclei.mpp
        return np.rint(((places - corner) / window.downsample - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)

    def lines(*layers: tuple[Iterable[np.ndarray], int]) -> np.ndarray:
        picture = patch.copy()
        for paths, colour in layers:
            cv2.polylines(
                picture, list(map(pixels, paths)), True, colour_of(colour), 2, cv2.LINE_AA, SUBPIXEL_BITS
            )
        return picture

    points, parts = nuclei.centres_um @ [1, 1j], Tessellation.of(nuclei)
    outlines = [shapely.get_coordinates(each.exterior) @ [1, 1j] * nuclei.mpp for each in nuclei.outlines]
    axes = measure_shapes(nuclei, settings.smoothing_um)[1]
    strokes = (points[:, None] + np.exp(1j * axes)[:, None] * [-AXIS_UM, AXIS_UM])[np.isfinite(axes)]
    entropy, textured = (
        measure_texture(nuclei, case.slide, settings.texture_mpp)["texture_entropy"],
        patch.copy(),
    )
    colours = colormaps["viridis"](np.interp(entropy, ENTROPY_SHOWN, (0, 1)), bytes=True)[:, :3].tolist()
    for index in np.flatnonzero(np.isfinite(entropy)):
        cv2.fillPoly(textured, [pixels(outlines[index])], colours[index], cv2.LINE_AA, SUBPIXEL_BITS)
    maps = {
        "Voronoi cells": lines((np.column_stack([parts.corners, parts.following]), 0)),
        "Delaunay triangles": lines((points[parts.triangles], 2)),
        "spanning tree": lines((points[parts.tree], 1)),
        "outlines and long axes": lines((outlines, 0), (strokes, 1)),
        "cluster graph": lines((points[Clusters.of(nuclei, settings.link_um).edges], 3)),
        "texture entropy, from {:g} (purple) to {:g} (yellow)".format(*ENTROPY_SHOWN): textured,
    }
    return [
        (f"{title}: {name}. {side * nuclei.mpp:.0f} µm across.", picture) for name, picture in maps.items()
    ]
