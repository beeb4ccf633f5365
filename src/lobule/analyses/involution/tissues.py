"""A slide's tissue classes, and what shows of each where they overlap. Everything here is in microns."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.geometry import moved, polygon_parts

EPITHELIUM, LUMEN, STROMA, FAT, VESSEL = "epithelium", "lumen", "intralobular stroma", "fat", "vessel"
OUTSIDE, BORDER = "extralobular stroma", "border"
CLASSES = (EPITHELIUM, LUMEN, STROMA, OUTSIDE, FAT, VESSEL)
# A hole lies just under a shape that fills it exactly, which may say that it is not a lumen.
HOLE_HANDICAP = 1 + 1e-6


def filled(polygons: np.ndarray) -> np.ndarray:
    return shapely.polygons(shapely.get_exterior_ring(polygons))


def holes(polygons: np.ndarray) -> np.ndarray:
    rings, owners = shapely.get_rings(polygons, return_index=True)
    return shapely.polygons(rings[1:][owners[1:] == owners[:-1]])


class Tissues:
    """Polygons and their labels, the topmost first: as in training, the smaller of two shapes wins."""

    def __init__(self, shapes: pd.DataFrame, mpp: float) -> None:
        whole = moved(shapes["geometry"].to_numpy(), 0, mpp)
        polygons, sources = polygon_parts(whole)
        labels = shapes["label"].replace(BORDER, STROMA).to_numpy(object)[sources]
        lumens = holes(polygons[labels == EPITHELIUM])
        sizes = np.append(shapely.area(whole)[sources], shapely.area(lumens) * HOLE_HANDICAP)
        order = np.argsort(sizes, kind="stable")
        self.polygons = np.append(polygons, lumens)[order]
        self.labels = np.append(labels, [LUMEN] * len(lumens))[order]
        self._tree = shapely.STRtree(self.polygons)

    def of(self, label: str) -> np.ndarray:
        return self.polygons[self.labels == label]

    def near(self, region: shapely.Geometry) -> np.ndarray:
        """The rows whose boxes meet the region's, the topmost first."""
        return np.sort(self._tree.query(region))

    def showing(self, region: shapely.Geometry) -> dict[str, np.ndarray]:
        """The uncovered pieces of each class round a region, with the whole of any acinus that reaches into it."""
        near = self.near(region)
        acini = self.polygons[near[self.labels[near] == EPITHELIUM]]
        frame = shapely.box(*shapely.total_bounds([region, *acini[shapely.intersects(region, acini)]]))
        near = self.near(frame)
        # Stroma that lies under everything else covers nothing, and may be as large as the slide.
        near = near[near <= near[self.labels[near] != OUTSIDE].max(initial=-1)]
        clipped = self.polygons[near]
        crossing = ~shapely.covers(frame, shapely.envelope(clipped))
        clipped[crossing] = shapely.intersection(clipped[crossing], frame)
        clipped, sources = polygon_parts(clipped)

        below, above = shapely.STRtree(clipped).query(clipped, predicate="intersects")
        shown = clipped.copy()
        for row, covering in pd.Series(clipped[above[above < below]]).groupby(below[above < below]):
            shown[row] = clipped[row] - shapely.union_all(covering)
        pieces, owners = polygon_parts(shown)
        labels = self.labels[near][sources][owners]
        return {label: pieces[labels == label] for label in CLASSES if label != OUTSIDE}
