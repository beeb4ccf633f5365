"""A slide's habitat: its reviewed tissue and cells, divided into the in situ and the invasive compartment.

Coordinates are level-0 pixels, except in the inference of invasive regions, which works in microns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.findings import Exclude
from lobule.analyses.slides import class_map_for, labelled, review_of
from lobule.annotations import Annotations, ClassMap, classified
from lobule.annotations.stitching import outline_pixels
from lobule.annotations.table import Kind, of_kind
from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.frame import Window

STAINED_CLASSES = ("epithelial", "stromal", "lymphocyte", "positive")
CLASSES = STAINED_CLASSES[:3]
EPITHELIAL, STROMAL, LYMPHOCYTE, POSITIVE = range(1, 5)
LARGEST_CELL_UM2 = 2000
COUNTED, FEW_CELLS = "counted", "too few epithelial cells"
UNREVIEWED, ENGULFED = "outside reviewed tissue", "within an invasive region"
# An outline that is drawn tight leaves its outermost cells outside, and they are not invasion.
RIM_UM = 15.0
SURROUNDINGS_UM, SURROUNDING_POINTS = 25.0, 24
# A misclassified cell is alone, or outnumbered as in a lymphoid cluster. Carcinoma is neither.
FEWEST_NEIGHBOURS, REACH_UM = 5, 40.0
SURVEYED_CELLS, LEAST_EPITHELIAL_SHARE = 8, 0.5
# Normal epithelial cells are small, so their nuclei stand closer than the carcinoma's on the same slide.
SURVEYED_SPACINGS, NORMAL_SPACING_UM, NORMAL_SPACING_RATIO = 15, 7.5, 0.8
GRID_UM, WIDEST_GAP_UM, MARGIN_UM = 5.0, 80.0, 10.0
FEWEST_INVASIVE_CELLS = 20
WIDEST_SLIDE_MM = 80
MOST_SPACINGS_MEASURED = 20_000
CELLS_AT_ONCE = 200_000


@dataclass(frozen=True)
class Cells:
    """The positions of a slide's cells, and the class of each, such as EPITHELIAL."""

    xy: np.ndarray
    """Sorted by x."""
    classes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells(self.xy[rows], self.classes[rows])


@dataclass(frozen=True)
class Outlines:
    """The areas that are drawn or predicted on a slide."""

    ducts: pd.DataFrame
    invasive: shapely.Geometry
    lobules: shapely.Geometry
    tissue: shapely.Geometry
    """The tissue in which ducts were looked for."""


def read_outlines(case: Case, settings: EcologySettings, mpp: float) -> Outlines:
    """Read a slide's ducts, invasive regions, lobules and tissue.

    They are scaled to pixels of `mpp` microns, so that a registered serial section can use them too.
    """
    shapes = labelled(case, settings, "areas", "duct", "invasive", "lobule", "tissue")
    scale, extent = case.slide.require_mpp() / mpp, shapely.box(*case.extent.corners)

    def merged(label: str) -> shapely.Geometry:
        return shapely.union_all(shapes["geometry"][shapes["label"] == label].to_numpy()) & extent

    def scaled(geometry: np.ndarray | shapely.Geometry) -> np.ndarray | shapely.Geometry:
        return shapely.transform(geometry, lambda xy: xy * scale)

    tissue, ducts = merged("tissue"), ducts_in_extent(case, shapes[shapes["label"] == "duct"])
    if tissue.is_empty:
        tissue = shapely.multipolygons(
            shapely.get_parts(outline_pixels(case.tissue.mask.astype(np.int32), case.tissue.window)[0])
        )
    if settings.ducts and len(ducts):
        tissue &= _reviewed(case, case.annotations, class_map_for(settings, "duct"), ducts, "areas")
    ducts = ducts.assign(geometry=scaled(ducts["geometry"].to_numpy()))
    return Outlines(ducts, *(scaled(area) for area in (merged("invasive"), merged("lobule"), tissue)))


def ducts_in_extent(case: Case, ducts: pd.DataFrame) -> pd.DataFrame:
    """The ducts whose centres lie in this row's region. The cores of a tissue microarray share one file."""
    centres = shapely.centroid(ducts["geometry"].to_numpy())
    return ducts[shapely.intersects(shapely.box(*case.extent.corners), centres)].reset_index(drop=True)


def read_cells(
    case: Case, settings: EcologySettings, names: tuple[str, ...]
) -> tuple[Cells, shapely.Geometry]:
    """Read a slide's cells of the classes `names`, and the area that was reviewed for all those classes."""
    class_map = class_map_for(settings, *names)
    annotations = _outlined_cells_as_points(case.annotations, class_map, case.slide.require_mpp())
    points = classified(annotations.shapes, class_map, "points", annotations.title)
    points = points[points["class_index"].between(1, len(names))]
    if points.empty:
        raise Exclude(f"no cells labelled {', '.join(names)}")
    cells = Cells(shapely.get_coordinates(points["geometry"].to_numpy()), points["class_index"].to_numpy())
    return cells[np.argsort(cells.xy[:, 0])], _reviewed(case, annotations, class_map, points, "points")


def _outlined_cells_as_points(annotations: Annotations, class_map: ClassMap, mpp: float) -> Annotations:
    """Replace outlined cells, such as QuPath's cell detection gives, with their centroids."""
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


@dataclass(frozen=True)
class Compartment:
    """An area of tissue, and the positions and classes of the cells in it."""

    area: shapely.Geometry
    xy: np.ndarray
    classes: np.ndarray
    tumour: np.ndarray
    """Which cells are its tumour cells: those inside counted ducts, or the invasive ones."""


@dataclass(frozen=True)
class Habitat:
    """A slide's two compartments. `ducts` has each duct's id, geometry, epithelial count and status."""

    mpp: float
    ducts: pd.DataFrame
    in_situ: Compartment
    invasive: Compartment

    @property
    def counted_ducts(self) -> np.ndarray:
        """The outlines of the ducts that are counted."""
        return self.ducts["geometry"][self.ducts["status"] == COUNTED].to_numpy()

    @property
    def centres(self) -> np.ndarray:
        """The centroids of the ducts that are counted."""
        return shapely.get_coordinates(shapely.centroid(self.counted_ducts))

    def mm2(self, geometry: shapely.Geometry | np.ndarray) -> np.ndarray:
        """The area of a geometry in square millimetres."""
        return shapely.area(geometry) * (self.mpp / 1000) ** 2


def divide_tissue(
    cells: Cells,
    reviewed: shapely.Geometry,
    outlines: Outlines,
    mpp: float,
    settings: EcologySettings,
    infer: bool,
) -> Habitat:
    """Divide a slide's reviewed tissue and cells into the in situ and the invasive compartment.

    Args:
        cells: The slide's cells.
        reviewed: The area in which cells were looked for.
        outlines: The slide's ducts, tissue and other areas.
        mpp: Microns per level-0 pixel.
        settings: The analysis's settings.
        infer: Whether to infer invasive regions from the cells, in place of taking the drawn ones.
    """
    tissue = _polygons_only(outlines.tissue & reviewed)
    cells = cells[is_within(tissue, cells.xy)]
    if not len(cells.classes):
        raise Exclude("no cell lies in reviewed tissue")
    epithelial = cells.classes == EPITHELIAL
    ducts = outlines.ducts[["id", "geometry"]].iloc[: None if settings.ducts else 0]
    shapes = ducts["geometry"].to_numpy()
    owner = _containing_outline(shapes, cells.xy)
    counts = np.bincount(owner[epithelial & (owner >= 0)], minlength=len(shapes))
    large = counts >= settings.min_cells
    # Cells outside all ducts have the owner -1, which picks the appended value.
    in_large = np.append(large, False)[owner]
    invasive = outlines.invasive if settings.ducts else shapely.MultiPolygon()
    if infer and settings.ducts:
        outside = ~in_large
        outside[outside] = ~is_within(
            shapely.buffer(shapes[large], RIM_UM / mpp, quad_segs=2), cells.xy[outside]
        )
        stray = epithelial & ~is_within(outlines.lobules, cells.xy)
        in_ducts = cells.xy[epithelial & (owner >= 0)] * mpp if settings.spare_lobules else None
        field = invasive_region(carcinoma_cells(cells.xy[outside] * mpp, stray[outside], in_ducts))
        invasive = shapely.transform(field, lambda um: um / mpp)

    shapely.prepare(tissue)
    status = np.select(
        [large & _engulfed(shapes, invasive, mpp), large, shapely.covers(tissue, shapes)],
        [ENGULFED, COUNTED, FEW_CELLS],
        UNREVIEWED,
    )
    counted = status == COUNTED
    invasive = shapely.union_all([invasive, *shapes[status == ENGULFED]]) & tissue
    shapely.prepare(invasive)
    invasive = _polygons_only(
        invasive - shapely.union_all(shapes[counted & shapely.intersects(invasive, shapes)])
    )
    in_counted = np.append(counted, not settings.ducts)[owner]
    invaded = is_within(invasive, cells.xy) & ~in_counted

    def compartment(area: shapely.Geometry, rows: np.ndarray, own: np.ndarray) -> Compartment:
        return Compartment(area, cells.xy[rows], cells.classes[rows], (epithelial & own)[rows])

    return Habitat(
        mpp,
        ducts.assign(epithelial=counts, status=status),
        compartment(_polygons_only(tissue - invasive), ~invaded, in_counted),
        compartment(invasive, invaded, ~in_large),
    )


def _engulfed(ducts: np.ndarray, invasive: shapely.Geometry, mpp: float) -> np.ndarray:
    """Which ducts are mostly surrounded by invasive tissue.

    Such a duct has no stroma of its own, and would look as if lymphocytes avoided it.
    """
    rings = shapely.boundary(shapely.buffer(shapely.convex_hull(ducts), SURROUNDINGS_UM / mpp, quad_segs=2))
    steps = np.arange(SURROUNDING_POINTS) / SURROUNDING_POINTS
    around = shapely.line_interpolate_point(rings[:, None], steps, normalized=True)
    shapely.prepare(invasive)
    return shapely.intersects(invasive, around).mean(axis=1) > 0.5


def _polygons_only(geometry: shapely.Geometry) -> shapely.Geometry:
    """Drop the lines that an intersection leaves where two outlines only touch."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))


def carcinoma_cells(xy: np.ndarray, stray: np.ndarray, in_situ: np.ndarray | None) -> np.ndarray:
    """The positions of the epithelial cells that stand in sheets or nests, and so are taken for invasion.

    Args:
        xy: The positions of all cells outside ducts, in microns.
        stray: Which of them are epithelial cells that might be invasive.
        in_situ: The positions of the cells inside ducts. If given, epithelium whose nuclei are packed much more
            closely than these is taken for normal, and left out.
    """
    candidates = xy[stray]
    if len(candidates) < FEWEST_INVASIVE_CELLS:
        return candidates[:0]
    everyone, strays = _tree(xy), _tree(candidates)
    spacing = _spacing(strays, candidates)
    normal_below = 0.0
    if in_situ is not None and len(in_situ) > 1:
        sample = in_situ[:: len(in_situ) // MOST_SPACINGS_MEASURED + 1]
        normal_below = min(
            NORMAL_SPACING_UM, NORMAL_SPACING_RATIO * np.median(_spacing(_tree(in_situ), sample))
        )
    found = []
    for part in np.array_split(candidates, len(candidates) // CELLS_AT_ONCE + 1):
        distances, nearest = strays.query(part, SURVEYED_SPACINGS)
        crowded = distances[:, FEWEST_NEIGHBOURS] <= REACH_UM
        dominant = stray[everyone.query(part, SURVEYED_CELLS)[1]].mean(axis=1) >= LEAST_EPITHELIAL_SHARE
        found.append(part[crowded & dominant & (np.median(spacing[nearest], axis=1) >= normal_below)])
    return np.concatenate(found)


def invasive_region(cells: np.ndarray) -> shapely.Geometry:
    """The area that covers carcinoma cells and the stroma between their nests, in microns.

    Pieces that hold fewer than FEWEST_CELLS are dropped.
    """
    if not len(cells):
        return shapely.MultiPolygon()
    if (span := np.ptp(cells, axis=0).max() / 1000) > WIDEST_SLIDE_MM:
        raise UserError(
            f"the cells span {span:,.0f} mm, and the limit is {WIDEST_SLIDE_MM}. Check the slide's mpp."
        )
    corner = (cells.min(axis=0) - WIDEST_GAP_UM) // GRID_UM * GRID_UM
    columns, rows = ((cells - corner) // GRID_UM).astype(int).T
    padding = round(WIDEST_GAP_UM / GRID_UM)
    mask = np.zeros((rows.max() + padding, columns.max() + padding), np.uint8)
    mask[rows, columns] = 1
    mask = cv2.erode(cv2.dilate(mask, _disc(WIDEST_GAP_UM / 2 + MARGIN_UM)), _disc(WIDEST_GAP_UM / 2))
    window = Window(corner[0], corner[1], mask.shape[1], mask.shape[0], GRID_UM)
    pieces = shapely.get_parts(outline_pixels(mask.astype(np.int32), window)[0])
    held = np.array([len(rows) for rows in _points_in_outlines(pieces, cells[np.argsort(cells[:, 0])])])
    return shapely.MultiPolygon(list(pieces[held >= FEWEST_INVASIVE_CELLS]))


def _tree(xy: np.ndarray) -> KDTree:
    return KDTree(xy, balanced_tree=False, compact_nodes=False)


def _spacing(tree: KDTree, members: np.ndarray) -> np.ndarray:
    return tree.query(members, [2])[0][:, 0]


def _disc(radius_um: float) -> np.ndarray:
    reach = round(radius_um / GRID_UM)
    return (np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= reach + 0.25).astype(np.uint8)


def _points_in_outlines(outlines: np.ndarray, xy: np.ndarray) -> Iterator[np.ndarray]:
    """Find the points inside each outline, and yield their indices in `xy`.

    `xy` must be sorted by x. That is far cheaper than a spatial index of millions of points.
    """
    x, y = np.ascontiguousarray(xy.T)
    shapely.prepare(outlines)
    for outline, (left, top, right, bottom) in zip(outlines, shapely.bounds(outlines), strict=True):
        start, end = np.searchsorted(x, left), np.searchsorted(x, right, "right")
        near = start + np.flatnonzero((y[start:end] >= top) & (y[start:end] <= bottom))
        yield near[shapely.intersects_xy(outline, x[near], y[near])]


def _containing_outline(outlines: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """The index of the outline that holds each point, or -1. `xy` must be sorted by x.

    Where outlines overlap the smaller wins, so that no cell counts twice.
    """
    order, owner = np.argsort(-shapely.area(outlines), kind="stable"), np.full(len(xy), -1)
    for index, rows in zip(order, _points_in_outlines(outlines[order], xy), strict=True):
        owner[rows] = index
    return owner


def is_within(area: shapely.Geometry | np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Whether each point lies in the area. `xy` must be sorted by x."""
    return _containing_outline(shapely.get_parts(area), xy) >= 0
