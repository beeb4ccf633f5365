"""A slide's reviewed tissue, divided into the in situ and the invasive compartment."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.ecology.invasion import carcinoma_cells, field_around
from lobule.analyses.ecology.lookup import owners, within
from lobule.analyses.ecology.shapes import EPITHELIAL, Cells, Outlines
from lobule.analyses.findings import Exclude

COUNTED, FEW_CELLS = "counted", "too few epithelial cells"
UNREVIEWED, ENGULFED = "outside reviewed tissue", "within an invasive region"
# An outline that is drawn tight leaves its outermost cells outside, and they are not invasion.
RIM_UM = 15.0
SURROUNDINGS_UM, SURROUNDING_POINTS = 25.0, 24


@dataclass(frozen=True)
class Compartment:
    area: shapely.Geometry
    xy: np.ndarray
    classes: np.ndarray
    tumour: np.ndarray
    """Which cells are the compartment's own epithelium."""


@dataclass(frozen=True)
class Habitat:
    """In level-0 pixels. `ducts` has every outline's id, geometry, epithelial count and status."""

    mpp: float
    ducts: pd.DataFrame
    in_situ: Compartment
    invasive: Compartment

    @property
    def centres(self) -> np.ndarray:
        counted = self.ducts["geometry"][self.ducts["status"] == COUNTED]
        return shapely.get_coordinates(shapely.centroid(counted.to_numpy()))

    def mm2(self, geometry: shapely.Geometry | np.ndarray) -> np.ndarray:
        return shapely.area(geometry) * (self.mpp / 1000) ** 2


def divide(
    cells: Cells,
    reviewed: shapely.Geometry,
    outlines: Outlines,
    mpp: float,
    settings: EcologySettings,
    infer: bool,
) -> Habitat:
    tissue = _areas(outlines.tissue & reviewed)
    cells = cells[within(tissue, cells.xy)]
    if not len(cells.classes):
        raise Exclude("no cell lies in reviewed tissue")
    epithelial = cells.classes == EPITHELIAL
    ducts = outlines.ducts[["id", "geometry"]].iloc[: None if settings.ducts else 0]
    shapes = ducts["geometry"].to_numpy()
    owner = owners(shapes, cells.xy)
    counts = np.bincount(owner[epithelial & (owner >= 0)], minlength=len(shapes))
    large = counts >= settings.min_cells
    # Cells outside all ducts have the owner -1, which picks the appended value.
    in_large = np.append(large, False)[owner]
    invasive = outlines.invasive if settings.ducts else shapely.MultiPolygon()
    if infer and settings.ducts:
        outside = ~in_large
        outside[outside] = ~within(
            shapely.buffer(shapes[large], RIM_UM / mpp, quad_segs=2), cells.xy[outside]
        )
        stray = epithelial & ~within(outlines.lobules, cells.xy)
        in_ducts = cells.xy[epithelial & (owner >= 0)] * mpp if settings.spare_lobules else None
        field = field_around(carcinoma_cells(cells.xy[outside] * mpp, stray[outside], in_ducts))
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
    invasive = _areas(invasive - shapely.union_all(shapes[counted & shapely.intersects(invasive, shapes)]))
    in_counted = np.append(counted, not settings.ducts)[owner]
    invaded = within(invasive, cells.xy) & ~in_counted

    def compartment(area: shapely.Geometry, rows: np.ndarray, own: np.ndarray) -> Compartment:
        return Compartment(area, cells.xy[rows], cells.classes[rows], (epithelial & own)[rows])

    return Habitat(
        mpp,
        ducts.assign(epithelial=counts, status=status),
        compartment(_areas(tissue - invasive), ~invaded, in_counted),
        compartment(invasive, invaded, ~in_large),
    )


def _engulfed(ducts: np.ndarray, invasive: shapely.Geometry, mpp: float) -> np.ndarray:
    """Such a duct has no stroma of its own, and would look as if lymphocytes shunned it."""
    rings = shapely.boundary(shapely.buffer(shapely.convex_hull(ducts), SURROUNDINGS_UM / mpp, quad_segs=2))
    steps = np.arange(SURROUNDING_POINTS) / SURROUNDING_POINTS
    around = shapely.line_interpolate_point(rings[:, None], steps, normalized=True)
    shapely.prepare(invasive)
    return shapely.intersects(invasive, around).mean(axis=1) > 0.5


def _areas(geometry: shapely.Geometry) -> shapely.Geometry:
    """Without the lines that are left where two outlines only touch."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))
