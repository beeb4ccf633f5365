"""The 241 features of each patient. Each slide's nuclei are measured, and then pooled and summarised by patient."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.appearance import (
    measure_shapes,
    measure_texture,
    shape_features,
    texture_features,
)
from lobule.analyses.morphometry.graphs import (
    ClusterGraph,
    cluster_features,
    graph_features,
    measure_clusters,
    measure_graph,
    measure_orientation,
    orientation_features,
)
from lobule.analyses.morphometry.nuclei import Nuclei, find_nuclei
from lobule.analyses.morphometry.summaries import Features, Samples
from lobule.analyses.slides import OpenCohort
from lobule.cohort.cases import Case
from lobule.slides import Slide

FAMILIES = (graph_features, shape_features, cluster_features, orientation_features, texture_features)
FEATURES = tuple(name for family in FAMILIES for name in family(defaultdict(lambda: np.empty(0))))


def measure_nuclei(nuclei: Nuclei, slide: Slide, settings: MorphometrySettings) -> Samples:
    """The measurements of all five families on one slide, before they are summarised."""
    shapes, axes = measure_shapes(nuclei, settings.smoothing_um)
    clusters = ClusterGraph.of(nuclei, settings.link_um)
    return {
        **measure_graph(nuclei),
        **shapes,
        **measure_clusters(nuclei, clusters),
        **measure_orientation(clusters, axes),
        **measure_texture(nuclei, slide, settings.texture_mpp),
    }


def pooled_features(slides: Sequence[Samples]) -> Features:
    """One patient's features, from the measurements of all their slides together."""
    samples = {name: np.concatenate([slide[name] for slide in slides]) for name in slides[0]}
    return {name: value for family in FAMILIES for name, value in family(samples).items()}


def family_of(feature: str) -> str:
    """The family that a feature belongs to, such as `shape`."""
    return feature.partition("_")[0]


@dataclass(frozen=True)
class CohortFeatures:
    """A cohort's features, and a table of how many nuclei each slide gave."""

    features: pd.DataFrame
    """Indexed by `patient_id`. A patient with too few nuclei has a row of NaN."""
    slides: pd.DataFrame

    @property
    def measured(self) -> pd.DataFrame:
        return self.features.dropna(how="all")


def survey(cohort: OpenCohort, settings: MorphometrySettings) -> CohortFeatures:
    """Measure every slide of a cohort, and compute each patient's features."""

    def measure(case: Case) -> tuple[dict[str, float], Samples]:
        nuclei, implausible = find_nuclei(case, settings)
        row = {
            "nuclei": len(nuclei),
            "cut_by_edge": int(nuclei.cut.sum()),
            "wrong_size": implausible,
            "regions": len(set(nuclei.region.tolist())),
            "area_mm2": nuclei.area.area * nuclei.mpp**2 / 1e6,
            "mpp": nuclei.mpp,
        }
        return row, measure_nuclei(nuclei, case.slide, settings)

    measured, rows = cohort.measure_patients(measure, pooled_features)
    slides = [{"patient_id": entry.patient_id, "slide_id": entry.slide_id, **row} for entry, row in measured]
    patients = pd.Index(dict.fromkeys(entry.patient_id for entry in cohort.entries), name="patient_id")
    features = pd.DataFrame([rows.get(patient, {}) for patient in patients], patients, list(FEATURES), float)
    few = features["graph_nuclei"] < settings.fewest_nuclei
    cohort.excluded += [
        Excluded(patient, "", f"{count:.0f} nuclei, and fewest_nuclei is {settings.fewest_nuclei}")
        for patient, count in features.loc[few, "graph_nuclei"].items()
    ]
    return CohortFeatures(features.mask(few, axis="index"), pd.DataFrame(slides))
