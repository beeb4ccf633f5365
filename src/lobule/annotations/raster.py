"""Shapes to label images, with no review applied."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.classes import IGNORE, SKIP, ClassMap
from lobule.annotations.scanline import PolygonPainter
from lobule.annotations.table import Kind, of_kind
from lobule.frame import Window


def classified(
    shapes: pd.DataFrame, class_map: ClassMap, kind: Kind, where: str = "The annotations"
) -> pd.DataFrame:
    """The shapes of one kind with their `class_index`, without regions of interest and skipped labels."""
    shapes = of_kind(shapes, kind)
    indices = class_map.indices(shapes["label"], where)
    return shapes.assign(class_index=indices)[indices != SKIP].reset_index(drop=True)


class AreaRaster:
    """Renders areas. Where they overlap `ignore` wins, and otherwise the smaller shape."""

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
        """Renumber, leaving out the objects that lie outside. Their classes are still painted."""
        inside = self._object_of[self._painter.overlapping(area) + 1]
        kept = np.isin(np.arange(len(self.objects)) + 1, inside)
        self.objects = self.objects[kept].reset_index(drop=True)
        self._object_of = np.append(0, np.cumsum(kept) * kept).astype(np.int32)[self._object_of]

    def render(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Classes (uint8), and objects (int32: 0, or position in `objects` + 1)."""
        painted = self._painter.paint(window).astype(np.intp)
        return self._class_of.take(painted), self._object_of.take(painted)
