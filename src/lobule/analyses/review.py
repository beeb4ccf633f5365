"""Where a slide was searched for the shapes that an analysis counts."""

from dataclasses import replace

import pandas as pd
import shapely

from lobule.annotations import IGNORE, Annotations, ClassMap, find_review, is_region
from lobule.annotations.labels import label_key
from lobule.annotations.review import Review
from lobule.annotations.table import Kind, of_kind
from lobule.cohort.cases import Case


def review_of(
    case: Case,
    annotations: Annotations,
    class_map: ClassMap,
    found: pd.DataFrame,
    kind: Kind,
    unmarked: str | None,
) -> Review:
    """For shapes like `found`, less what is ignored. A model looks everywhere, unless its own file has regions."""
    areas = of_kind(annotations.shapes, "areas")
    labels = areas["label"].unique()
    regions = areas[areas["label"].isin([name for name in labels if is_region(class_map.target(name))])]
    if (found["origin"] == "predicted").any() and not regions["file"].isin(found["file"].unique()).any():
        extent = shapely.box(*case.extent.corners)
        review = Review((extent,) * (len(class_map.names) + 1), extent)
    else:
        if kind == "areas":
            others = {label_key(name): "skip" for name in class_map.unknown(labels)}
            class_map = replace(class_map, targets={**class_map.targets, **others})
        review = find_review(annotations, class_map, case.slide, kind, region=case.extent, unmarked=unmarked)
    is_ignored = areas["label"].isin([name for name in labels if class_map.index(name) == IGNORE])
    ignored = shapely.union_all(areas["geometry"][is_ignored].to_numpy())
    return Review(tuple(area - ignored for area in review.searched), review.complete - ignored)
