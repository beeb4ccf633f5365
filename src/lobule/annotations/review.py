"""Which parts of a slide were reviewed, and for which classes. The same for areas and for points."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.classes import IGNORE, ClassMap
from lobule.annotations.labels import is_region, region_scope
from lobule.annotations.raster import classified
from lobule.annotations.stitching import outline_pixels
from lobule.annotations.table import Annotations, Kind, of_kind
from lobule.errors import UserError, listed
from lobule.frame import Box
from lobule.slides import Slide, find_tissue

UNMARKED = ("background", "unknown")


@dataclass(frozen=True)
class Review:
    """`searched[i]` is where shapes of class index i count. In `complete`, no shape means background."""

    searched: tuple[Geometry, ...]
    complete: Geometry
    notes: tuple[str, ...] = ()


class _Region(NamedTuple):
    file: int
    scope: set[int]
    """The indices of the classes that it was searched for."""
    outline: Geometry


def find_review(
    annotations: Annotations,
    class_map: ClassMap,
    slide: Slide,
    kind: Kind,
    *,
    region: Box | None = None,
    unmarked: str | None = None,
) -> Review:
    if unmarked not in (None, *UNMARKED):
        raise UserError(f"unmarked={unmarked} is not a choice. Use unmarked=background or unmarked=unknown.")
    limit = shapely.box(*slide.bounds.corners) & shapely.box(*(region or slide.bounds).corners)
    classes = set(range(1, len(class_map.names) + 1))
    shapes = classified(annotations.shapes, class_map, kind, annotations.title)
    drawn = {file: set(rows.unique()) & classes for file, rows in shapes.groupby("file")["class_index"]}

    others = _other_tasks_files(annotations, class_map, kind)
    regions = _regions(annotations.shapes, class_map, classes, drawn, others)
    # Another task's regions, in that task's own file, say nothing about this one.
    unrelated = drawn and not any(roi.scope or roi.file in drawn for roi in regions)
    if regions and not unrelated:
        return _review_in(regions, limit, class_map, annotations.title)

    if others and len(others) == len(annotations.files):
        note = (
            f"{annotations.title}: holds no {kind}, so nothing counts. If none were there, "
            f"add a region such as 'ROI: {listed(class_map.names)}'."
        )
        return Review((shapely.Polygon(),) * (len(classes) + 1), shapely.Polygon(), (note,))

    masks = annotations.masks if kind == "areas" else {}
    masked = set().union(*(_bare_scope(file, classes, drawn) for file in masks))
    if not slide.whole_slide or (masks and masked == classes):
        complete = limit
    elif unmarked == "background":
        complete = limit & _tissue(slide, region)
    elif unmarked == "unknown":
        complete = shapely.Polygon()
    else:
        raise UserError(
            f"{annotations.title}: no region of interest says which parts of this whole slide were reviewed. "
            "Draw regions with the class ROI, or set unmarked=background if all tissue was reviewed, "
            "or unmarked=unknown if only the shapes count."
        )
    return Review((limit,) * (len(classes) + 1), complete)


def _review_in(regions: list[_Region], limit: Geometry, class_map: ClassMap, title: str) -> Review:
    searched, notes = [], []
    for index, name in enumerate(class_map.names, 1):
        outlines = [roi.outline for roi in regions if index in roi.scope]
        searched.append(limit & shapely.union_all(outlines))
        if not outlines:
            notes.append(
                f"{title}: no region of interest covers '{name}', so neither its shapes nor the "
                f"background count. If it was searched for, add it to a region's label, as in 'ROI: {name}'."
            )
    anywhere = shapely.union_all([roi.outline for roi in regions])
    complete = shapely.intersection_all([limit, anywhere, *searched])
    return Review((complete, *searched), complete, tuple(notes))


def _other_tasks_files(annotations: Annotations, class_map: ClassMap, kind: Kind) -> set[int]:
    """Files with shapes, but none of this kind. That cells were marked doesn't say that there are no ducts."""
    shapes = _findings(annotations.shapes, class_map)
    masks = set(annotations.masks) if kind == "points" else set()
    return (set(shapes["file"].unique()) | masks) - set(of_kind(shapes, kind)["file"].unique())


def _findings(shapes: pd.DataFrame, class_map: ClassMap) -> pd.DataFrame:
    """Regions of interest and ignored shapes say where to look, and may serve any task."""
    ignored = [name for name in shapes["label"].unique() if class_map.index(name) == IGNORE]
    return shapes[~_are_regions(shapes, class_map) & ~shapes["label"].isin(ignored)]


def _are_regions(shapes: pd.DataFrame, class_map: ClassMap) -> pd.Series:
    return shapes["label"].isin(
        [name for name in shapes["label"].unique() if is_region(class_map.target(name))]
    )


def _regions(
    shapes: pd.DataFrame, class_map: ClassMap, classes: set[int], drawn: dict[int, set[int]], others: set[int]
) -> list[_Region]:
    """One for each spelling of a region of interest in each file."""
    outlines = of_kind(shapes[_are_regions(shapes, class_map)], "areas")
    with_regions, with_shapes = set(outlines["file"]), set(_findings(shapes, class_map)["file"])
    served = with_shapes - with_regions
    regions = []
    for (file, label), rows in outlines.groupby(["file", "label"]):
        if named := region_scope(class_map.target(label)):
            scope = classes & {class_map.index(name) or IGNORE for name in named}
        elif file in others or (file not in with_shapes and served and served <= others):
            scope = set()
        elif file in with_shapes:
            scope = _bare_scope(file, classes, drawn)
        else:  # a file of nothing but regions serves the files that have none
            scope = _bare_scope(file, classes, {f: c for f, c in drawn.items() if f in with_regions})
        regions.append(_Region(file, scope, shapely.union_all(rows["geometry"].to_numpy())))
    return regions


def _bare_scope(file: int, classes: set[int], drawn: dict[int, set[int]]) -> set[int]:
    """Every class except those drawn only in other files."""
    return classes.difference(*drawn.values()) | drawn.get(file, set())


def _tissue(slide: Slide, region: Box | None) -> Geometry:
    tissue = find_tissue(slide, region)
    outlines, _ = outline_pixels(tissue.mask.astype(np.int32), tissue.window)
    return shapely.MultiPolygon(list(shapely.get_parts(outlines)))
