"""A slide's areas as label images, counted only where they were reviewed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.classes import IGNORE, SKIP, ClassMap, is_region, label_key, region_scope
from lobule.annotations.geometry import PolygonPainter, polygon_parts
from lobule.annotations.stitching import outline_pixels
from lobule.annotations.table import Annotations, Kind, of_kind, shape_table
from lobule.errors import UserError, listed
from lobule.frame import Box, Window
from lobule.slides import Slide, find_tissue

UNMARKED = ("background", "unknown")

BLANK_LABELS = ("0", "black")


@dataclass(frozen=True)
class Review:
    """The parts of a slide that were reviewed.

    `searched[i]` is where shapes of class index i count. `complete` was searched for every class, so whatever has no
    shape there is background. `notes` are warnings for the user.
    """

    searched: tuple[Geometry, ...]
    complete: Geometry
    notes: tuple[str, ...] = ()


class _Region(NamedTuple):
    file: int
    scope: set[int]
    """The indices of the classes that it was searched for."""
    outline: Geometry


def classified(
    shapes: pd.DataFrame, class_map: ClassMap, kind: Kind, where: str = "The annotations"
) -> pd.DataFrame:
    """The areas or points of a shape table, with a column `class_index`.

    Regions of interest and skipped labels are left out. `where` names the files in the error for an unmapped label.
    """
    shapes = of_kind(shapes, kind)
    indices = class_map.indices(shapes["label"], where)
    return shapes.assign(class_index=indices)[indices != SKIP].reset_index(drop=True)


class AreaRaster:
    """Paints a slide's areas into label images, whether or not they were reviewed.

    Where areas overlap, `ignore` wins, and otherwise the smaller shape. `objects` holds the foreground shapes.
    """

    def __init__(self, shapes: pd.DataFrame, class_map: ClassMap) -> None:
        areas = classified(shapes, class_map, "areas")
        geometries, classes = areas["geometry"].to_numpy(), areas["class_index"].to_numpy()
        foreground = (classes != 0) & (classes != IGNORE)
        order = np.lexsort((-shapely.area(geometries), classes == IGNORE))
        self.objects = areas[foreground].reset_index(drop=True)
        self.stacked = areas.iloc[order]  # all areas, the bottom one first
        self._painter = PolygonPainter(geometries[order])
        self._class_of = np.append(0, classes[order]).astype(np.uint8)
        self._object_of = np.append(0, (np.cumsum(foreground) * foreground)[order]).astype(np.int32)

    def keep_objects_in(self, area: PolygonPainter) -> None:
        """Drop the objects that lie outside `area`, and renumber the rest. Their classes are still painted."""
        inside = self._object_of[self._painter.overlapping(area) + 1]
        kept = np.isin(np.arange(len(self.objects)) + 1, inside)
        self.objects = self.objects[kept].reset_index(drop=True)
        self._object_of = np.append(0, np.cumsum(kept) * kept).astype(np.int32)[self._object_of]

    def render(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """A window's class indices (uint8) and object numbers (int32: position in `objects` + 1, or 0)."""
        painted = self._painter.paint(window).astype(np.intp)
        return self._class_of.take(painted), self._object_of.take(painted)


class LabelledAreas:
    """A slide's ground truth for segmentation: its areas, counted only where they were reviewed.

    `objects` holds the foreground shapes that reach into `reviewed`, with their `class_index`. The arguments are as
    for `find_review`.
    """

    def __init__(
        self,
        annotations: Annotations,
        class_map: ClassMap,
        slide: Slide,
        *,
        region: Box | None = None,
        unmarked: str | None = None,
    ) -> None:
        annotations, blank_ignored = _with_blanks(annotations, class_map)
        review = find_review(annotations, class_map, slide, "areas", region=region, unmarked=unmarked)
        if blank_ignored:
            review = replace(review, complete=shapely.Polygon())
        self.review = review
        self.notes = list(review.notes)
        self._raster = AreaRaster(annotations.shapes, class_map)
        self._parts = _counted_parts(self._raster.stacked, review)
        self._counted = PolygonPainter(self._parts)
        self._raster.keep_objects_in(self._counted)
        self.objects = self._raster.objects

    @cached_property
    def reviewed(self) -> Geometry:
        """The area that is trained on and scored. Ignored shapes are cut out of it."""
        return shapely.disjoint_subset_union_all(self._parts) if len(self._parts) else shapely.Polygon()

    def touches(self, window: Window) -> bool:
        """Whether any reviewed area lies in the window."""
        return self._counted.touches(window)

    def render(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """As `AreaRaster.render`, but with IGNORE and no object outside `reviewed`."""
        classes, objects = self._raster.render(window)
        outside = self._counted.paint(window) == 0
        classes[outside] = IGNORE
        objects[outside] = 0
        return classes, objects


def _with_blanks(annotations: Annotations, class_map: ClassMap) -> tuple[Annotations, bool]:
    """Follow `classes=` for the zeros of masks: outline them if they are a class, and say if they are ignored."""
    mapped = {*class_map.targets, *map(label_key, class_map.names)}
    label = next((label for label in (*BLANK_LABELS, "background") if label in mapped), "background")
    index = class_map.index(label) or 0
    if not annotations.masks or index <= 0:
        return annotations, False
    if index == IGNORE:
        return annotations, True
    shapes, tables = annotations.shapes, []
    for file, cover in annotations.masks.items():
        marked = shapely.disjoint_subset_union_all(shapes["geometry"][shapes["file"] == file].to_numpy())
        parts, _ = polygon_parts(shapely.box(*cover.extent.corners) - marked)
        ids = [f"blank-{file + 1}.{number + 1}" for number in range(len(parts))]
        tables.append(shape_table(parts, label, origin="drawn", ids=ids).assign(file=file))
    return replace(annotations, shapes=pd.concat([shapes, *tables], ignore_index=True)), False


def _counted_parts(stacked: pd.DataFrame, review: Review) -> np.ndarray:
    """Polygons, which may overlap, that together make up what counts."""
    geometries, classes = stacked["geometry"].to_numpy(), stacked["class_index"].to_numpy()
    shapely.prepare([review.complete, *review.searched])
    parts = [polygon_parts(review.complete)[0]]
    beyond = (classes != IGNORE) & ~shapely.covers(review.complete, geometries)
    for index in np.unique(classes[beyond]):
        searched = review.searched[index]
        rows = np.flatnonzero(beyond & (classes == index) & shapely.intersects(searched, geometries))
        counted = geometries[rows]
        crossing = ~shapely.covers(searched, counted)
        counted[crossing] = shapely.intersection(counted[crossing], searched)
        # A shape on top decides its pixels, also where its own class wasn't reviewed.
        alike = [other for other, area in enumerate(review.searched) if area is searched]
        rivals = np.flatnonzero(beyond & ~np.isin(classes, alike))
        below, above = shapely.STRtree(geometries[rivals]).query(counted, predicate="intersects")
        on_top = rivals[above] > rows[below]
        parts.append(_cut(counted, below[on_top], geometries[rivals[above[on_top]]]))
    counted, ignored = np.concatenate(parts), geometries[classes == IGNORE]
    below, above = shapely.STRtree(ignored).query(counted, predicate="intersects")
    return _cut(counted, below, ignored[above])


def _cut(geometries: np.ndarray, rows: np.ndarray, cutters: np.ndarray) -> np.ndarray:
    """The polygons left when each cutter is taken from the geometry in its row."""
    for row, group in pd.Series(cutters).groupby(rows):
        without_lines, _ = polygon_parts(geometries[row])
        geometries[row] = shapely.MultiPolygon(list(without_lines)) - shapely.union_all(group)
    return polygon_parts(geometries)[0]


# Which parts of a slide were reviewed, and for which classes. The rules are the same for areas and for points.


def find_review(
    annotations: Annotations,
    class_map: ClassMap,
    slide: Slide,
    kind: Kind,
    *,
    region: Box | None = None,
    unmarked: str | None = None,
) -> Review:
    """Work out what was reviewed from a slide's regions of interest, its masks and the setting `unmarked`.

    Args:
        kind: Whether the task learns from areas or from points.
        region: The part of the slide that is this patient's, such as one core of a tissue microarray.
        unmarked: For a whole slide with no region of interest, "background" if all its tissue was reviewed, or
            "unknown" if only the shapes count.
    """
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
    """The files that have shapes, but none of this kind. A file of cells doesn't say that there are no ducts."""
    shapes = _findings(annotations.shapes, class_map)
    masks = set(annotations.masks) if kind == "points" else set()
    return (set(shapes["file"].unique()) | masks) - set(of_kind(shapes, kind)["file"].unique())


def _findings(shapes: pd.DataFrame, class_map: ClassMap) -> pd.DataFrame:
    """The shapes other than regions of interest and ignored areas, which may serve any task."""
    ignored = [name for name in shapes["label"].unique() if class_map.index(name) == IGNORE]
    return shapes[~_are_regions(shapes, class_map) & ~shapes["label"].isin(ignored)]


def _are_regions(shapes: pd.DataFrame, class_map: ClassMap) -> pd.Series:
    return shapes["label"].isin(
        [name for name in shapes["label"].unique() if is_region(class_map.target(name))]
    )


def _regions(
    shapes: pd.DataFrame, class_map: ClassMap, classes: set[int], drawn: dict[int, set[int]], others: set[int]
) -> list[_Region]:
    """The regions of interest, merged by file and label, each with the classes that it was searched for."""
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
    """The classes that a plain `ROI` in this file covers: all but those that only other files have."""
    return classes.difference(*drawn.values()) | drawn.get(file, set())


def _tissue(slide: Slide, region: Box | None) -> Geometry:
    tissue = find_tissue(slide, region)
    outlines, _ = outline_pixels(tissue.mask.astype(np.int32), tissue.window)
    return shapely.MultiPolygon(list(shapely.get_parts(outlines)))
