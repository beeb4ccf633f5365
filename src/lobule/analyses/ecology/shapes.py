"""A slide's cells and outlines, and the tissue in which both were looked for. All in level-0 pixels."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.findings import Exclude
from lobule.analyses.review import review_of
from lobule.analyses.slides import labelled, renaming
from lobule.annotations import Annotations, ClassMap, classified
from lobule.annotations.stitching import outline_pixels
from lobule.annotations.table import Kind, of_kind
from lobule.cohort.cases import Case

STAINED_CLASSES = ("epithelial", "stromal", "lymphocyte", "positive")
CLASSES = STAINED_CLASSES[:3]
EPITHELIAL, STROMAL, LYMPHOCYTE, POSITIVE = range(1, 5)
LARGEST_CELL_UM2 = 2000


@dataclass(frozen=True)
class Cells:
    xy: np.ndarray
    """Sorted by x."""
    classes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells(self.xy[rows], self.classes[rows])


@dataclass(frozen=True)
class Outlines:
    ducts: pd.DataFrame
    invasive: shapely.Geometry
    lobules: shapely.Geometry
    tissue: shapely.Geometry
    """Only where ducts were looked for."""


def read_outlines(case: Case, settings: EcologySettings, mpp: float) -> Outlines:
    """In pixels of `mpp`, which is another slide's where that one borrows these outlines."""
    shapes = labelled(case, settings, "areas", "duct", "invasive", "lobule", "tissue")
    scale, extent = case.slide.require_mpp() / mpp, shapely.box(*case.extent.corners)

    def merged(label: str) -> shapely.Geometry:
        return shapely.union_all(shapes["geometry"][shapes["label"] == label].to_numpy()) & extent

    def scaled(geometry: np.ndarray | shapely.Geometry) -> np.ndarray | shapely.Geometry:
        return shapely.transform(geometry, lambda xy: xy * scale)

    tissue, ducts = merged("tissue"), own_ducts(case, shapes[shapes["label"] == "duct"])
    if tissue.is_empty:
        tissue = shapely.multipolygons(
            shapely.get_parts(outline_pixels(case.tissue.mask.astype(np.int32), case.tissue.window)[0])
        )
    if settings.ducts and len(ducts):
        tissue &= _reviewed(case, case.annotations, renaming(settings, "duct"), ducts, "areas")
    ducts = ducts.assign(geometry=scaled(ducts["geometry"].to_numpy()))
    return Outlines(ducts, *(scaled(area) for area in (merged("invasive"), merged("lobule"), tissue)))


def own_ducts(case: Case, ducts: pd.DataFrame) -> pd.DataFrame:
    """The cores of a tissue microarray share one file."""
    centres = shapely.centroid(ducts["geometry"].to_numpy())
    return ducts[shapely.intersects(shapely.box(*case.extent.corners), centres)].reset_index(drop=True)


def read_cells(
    case: Case, settings: EcologySettings, names: tuple[str, ...]
) -> tuple[Cells, shapely.Geometry]:
    """The cells, and where every class of them was looked for."""
    class_map = renaming(settings, *names)
    annotations = _outlined_cells_as_points(case.annotations, class_map, case.slide.require_mpp())
    points = classified(annotations.shapes, class_map, "points", annotations.title)
    points = points[points["class_index"].between(1, len(names))]
    if points.empty:
        raise Exclude(f"no cells labelled {', '.join(names)}")
    cells = Cells(shapely.get_coordinates(points["geometry"].to_numpy()), points["class_index"].to_numpy())
    return cells[np.argsort(cells.xy[:, 0])], _reviewed(case, annotations, class_map, points, "points")


def _outlined_cells_as_points(annotations: Annotations, class_map: ClassMap, mpp: float) -> Annotations:
    """QuPath's cell detection gives outlines."""
    areas = of_kind(annotations.shapes, "areas")
    labels = [label for label in areas["label"].unique() if 0 < (class_map.index(label) or 0) <= POSITIVE]
    outlines = areas["geometry"][areas["label"].isin(labels)]
    outlines = outlines[shapely.area(outlines.to_numpy()) * mpp**2 <= LARGEST_CELL_UM2]
    if outlines.empty:
        return annotations
    shapes = annotations.shapes.copy()
    shapes.loc[outlines.index, "geometry"] = shapely.centroid(outlines.to_numpy())
    return replace(annotations, shapes=shapes)


def _reviewed(
    case: Case, annotations: Annotations, class_map: ClassMap, found: pd.DataFrame, kind: Kind
) -> shapely.Geometry:
    complete = review_of(case, annotations, class_map, found, kind, case.reading.unmarked).complete
    if complete.is_empty:
        raise Exclude(f"no region was reviewed for all of {', '.join(class_map.names)}")
    return complete
