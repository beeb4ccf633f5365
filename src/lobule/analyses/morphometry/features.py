"""The 241 features: measurements of each slide, pooled and then summarised for the patient."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.cluster_graph import Clusters, cluster_features, measure_clusters
from lobule.analyses.morphometry.global_graph import graph_features, measure_graph
from lobule.analyses.morphometry.nuclei import Nuclei
from lobule.analyses.morphometry.orientation import measure_orientation, orientation_features
from lobule.analyses.morphometry.shape import measure_shapes, shape_features
from lobule.analyses.morphometry.summaries import Features, Samples
from lobule.analyses.morphometry.texture import measure_texture, texture_features
from lobule.slides import Slide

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
