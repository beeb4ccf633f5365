"""A slide's area labels, counted only where they were reviewed."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.classes import IGNORE, ClassMap
from lobule.annotations.geometry import polygon_parts
from lobule.annotations.labels import label_key
from lobule.annotations.raster import AreaRaster
from lobule.annotations.review import Review, find_review
from lobule.annotations.scanline import PolygonPainter
from lobule.annotations.table import Annotations, shape_table
from lobule.frame import Box, Window
from lobule.slides import Slide

BLANK_LABELS = ("0", "black")


class LabelledAreas:
    """`objects` are the shapes of foreground classes that reach into `reviewed`, with their `class_index`."""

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
        """Everything that counts, which leaves out ignored shapes."""
        return shapely.disjoint_subset_union_all(self._parts) if len(self._parts) else shapely.Polygon()

    def touches(self, window: Window) -> bool:
        return self._counted.touches(window)

    def render(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """As `AreaRaster.render`, but with IGNORE and no object outside `reviewed`."""
        classes, objects = self._raster.render(window)
        outside = self._counted.paint(window) == 0
        classes[outside] = IGNORE
        objects[outside] = 0
        return classes, objects


def _with_blanks(annotations: Annotations, class_map: ClassMap) -> tuple[Annotations, bool]:
    """Apply a mapping of the masks' zero: outline it if it is a class, and say whether it is ignored."""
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
