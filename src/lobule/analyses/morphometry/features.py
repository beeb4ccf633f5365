"""The 241 features of each patient, and pictures of what they measure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd
import shapely
from matplotlib import colormaps

from lobule.analyses.findings import Excluded
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.appearance import (
    measure_shapes,
    measure_texture,
    shape_features,
    texture_features,
)
from lobule.analyses.morphometry.graphs import (
    Clusters,
    Tessellation,
    cluster_features,
    graph_features,
    measure_clusters,
    measure_graph,
    measure_orientation,
    orientation_features,
)
from lobule.analyses.morphometry.nuclei import Features, Nuclei, Samples, find_nuclei
from lobule.analyses.slides import OpenCohort
from lobule.cohort.cases import Case
from lobule.frame import Window
from lobule.palette import colour_of
from lobule.slides import Slide

# The 241 features: measurements of each slide, pooled and then summarised for the patient.

FAMILIES = (graph_features, shape_features, cluster_features, orientation_features, texture_features)
FEATURES = tuple(name for family in FAMILIES for name in family(defaultdict(lambda: np.empty(0))))


def measure_nuclei(nuclei: Nuclei, slide: Slide, settings: MorphometrySettings) -> Samples:
    shapes, axes = measure_shapes(nuclei, settings.smoothing_um)
    clusters = Clusters.of(nuclei, settings.link_um)
    return {
        **measure_graph(nuclei),
        **shapes,
        **measure_clusters(nuclei, clusters),
        **measure_orientation(clusters, axes),
        **measure_texture(nuclei, slide, settings.texture_mpp),
    }


def pooled_features(slides: Sequence[Samples]) -> Features:
    samples = {name: np.concatenate([slide[name] for slide in slides]) for name in slides[0]}
    return {name: value for family in FAMILIES for name, value in family(samples).items()}


def family_of(feature: str) -> str:
    return feature.partition("_")[0]


# A cohort's features, a row per patient.


@dataclass(frozen=True)
class Survey:
    features: pd.DataFrame
    """Indexed by `patient_id`. A patient with too few nuclei has a row of NaN."""
    slides: pd.DataFrame

    @property
    def measured(self) -> pd.DataFrame:
        return self.features.dropna(how="all")


def survey(cohort: OpenCohort, settings: MorphometrySettings) -> Survey:
    rows: dict[str, Features] = {}
    # A patient's slides come together, so only one patient's nuclei are held at a time.
    waiting: dict[str, list[Samples]] = {}

    def pool() -> None:
        rows.update({patient: pooled_features(slides) for patient, slides in waiting.items()})
        waiting.clear()

    def measure(case: Case) -> dict[str, float]:
        if case.entry.patient_id not in waiting:
            pool()
        nuclei, implausible = find_nuclei(case, settings)
        waiting.setdefault(case.entry.patient_id, []).append(measure_nuclei(nuclei, case.slide, settings))
        return {
            "nuclei": len(nuclei),
            "cut_by_edge": int(nuclei.cut.sum()),
            "wrong_size": implausible,
            "regions": len(set(nuclei.region.tolist())),
            "area_mm2": nuclei.area.area * nuclei.mpp**2 / 1e6,
            "mpp": nuclei.mpp,
        }

    slides = [
        {"patient_id": e.patient_id, "slide_id": e.slide_id, **row} for e, row in cohort.measure(measure)
    ]
    pool()
    patients = pd.Index(dict.fromkeys(entry.patient_id for entry in cohort.entries), name="patient_id")
    features = pd.DataFrame([rows.get(patient, {}) for patient in patients], patients, list(FEATURES), float)
    few = features["graph_nuclei"] < settings.fewest_nuclei
    cohort.excluded += [
        Excluded(patient, "", f"{count:.0f} nuclei, and fewest_nuclei is {settings.fewest_nuclei}")
        for patient, count in features.loc[few, "graph_nuclei"].items()
    ]
    return Survey(features.mask(few, axis="index"), pd.DataFrame(slides))


# What each family measures, drawn on a patch of a slide.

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
