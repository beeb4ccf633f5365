"""A section's contents as shape tables, in level-0 pixels."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table
from lobule.demo.section import Section
from lobule.demo.structures import Structure

# Vertices on a binary grid are exact, print short and compress well.
STEPS_PER_PIXEL = 16


def annotation_shapes(section: Section, mpp: float) -> pd.DataFrame:
    """What a pathologist would hand over: the ducts, and a region that marks the slide as searched."""
    ducts = section.tissue.find("duct")
    side = round(section.side_um / mpp)
    return shape_table(
        [shapely.box(0, 0, side, side), *_outlines(ducts, mpp)],
        ["ROI: duct", *(duct.label for duct in ducts)],
        origin="drawn",
        ids=[f"{section.id}-roi", *(duct.id for duct in ducts)],
    )


def cell_shapes(slide_id: str, nuclei: pd.DataFrame, side: int) -> pd.DataFrame:
    """A dot on every nucleus in the middle of the slide, and the region that says so."""
    region, cells = middle(side), dots(nuclei)
    cells = cells[shapely.contains(region, cells["geometry"].to_numpy())]
    return shape_table(
        [region, *cells["geometry"]],
        ["ROI", *cells["label"]],
        origin="drawn",
        ids=[f"{slide_id}-cells-roi", *cells["id"]],
    )


def middle(side: int) -> shapely.Polygon:
    return shapely.box(side // 4, side // 4, 3 * side // 4, 3 * side // 4)


def dots(nuclei: pd.DataFrame) -> pd.DataFrame:
    centres = shapely.centroid(nuclei["geometry"].to_numpy())
    return nuclei.assign(geometry=shapely.set_precision(centres, 1 / STEPS_PER_PIXEL))


def structure_shapes(section: Section, mpp: float) -> pd.DataFrame:
    found = list(section.tissue.walk())
    return shape_table(
        _outlines(found, mpp),
        [structure.label for structure in found],
        origin="drawn",
        ids=[structure.id for structure in found],
        parent=[structure.parent for structure in found],
        pattern=[structure.pattern for structure in found],
        grade=pd.array([structure.grade for structure in found], "Int64"),
        involution=pd.array([structure.involution for structure in found], "Int64"),
    )


def nucleus_shapes(section: Section, mpp: float) -> pd.DataFrame:
    nuclei = section.nuclei
    return shape_table(
        shapely.polygons(_in_pixels(section.nuclear_outlines, mpp)),
        nuclei["label"].tolist(),
        origin="drawn",
        ids=[f"{section.id}-nucleus-{number + 1}" for number in range(len(nuclei))],
        **{column: nuclei[column].astype("str") for column in ("compartment", "parent", "ihc")},
    )


def _outlines(structures: list[Structure], mpp: float) -> np.ndarray:
    scaled = shapely.transform([structure.outline for structure in structures], lambda um: um / mpp)
    return shapely.set_precision(scaled, 1 / STEPS_PER_PIXEL)


def _in_pixels(points_um: np.ndarray, mpp: float) -> np.ndarray:
    return np.round(points_um / mpp * STEPS_PER_PIXEL) / STEPS_PER_PIXEL
