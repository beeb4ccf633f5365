"""Choosing the nuclei to measure on a slide: those of plausible size in the reviewed parts of its DCIS."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from lobule.analyses.findings import Exclude
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.slides import class_map_for, labelled
from lobule.annotations.classes import FOREGROUND, is_region, label_key, region_scope
from lobule.annotations.geometry import polygon_parts
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed

DEFAULT_LABELS = ("nucleus", FOREGROUND)
MOST_NUCLEI = 2_000_000
LONGEST_UM = 100
# Further than any two nuclei of a slide are.
REGIONS_APART_UM = 1e6
# Lengths this close are equal, so that rounding never decides what is joined or chosen.
TIE_UM = 1e-6


@dataclass(frozen=True)
class Nuclei:
    """The nuclei that are measured on one slide.

    `outlines` and `area` are in level-0 pixels. `region` says which connected part of `area` each nucleus lies in.
    """

    outlines: np.ndarray
    centres_um: np.ndarray
    region: np.ndarray
    cut: np.ndarray
    """Which nuclei the image's edge cuts, so that their outlines are incomplete."""
    area: shapely.Geometry
    mpp: float

    @classmethod
    def within(
        cls, outlines: np.ndarray, area: shapely.Geometry, image: shapely.Geometry, mpp: float
    ) -> "Nuclei":
        """Keep the nuclei whose centroids lie in the area. A nucleus that was drawn twice counts once."""
        regions, _ = polygon_parts(area & image)
        points = shapely.centroid(outlines)
        centres = shapely.get_coordinates(points)
        region, inside = shapely.STRtree(points).query(regions, predicate="contains")
        order = np.sort(np.unique(centres[inside] @ [1, 1j], return_index=True)[1])
        kept, area = inside[order], shapely.multipolygons(regions)
        bounds, limits = shapely.bounds(outlines[kept]), shapely.bounds(image)
        cut = np.hstack([limits[:2] - bounds[:, :2], bounds[:, 2:] - limits[2:]]).max(axis=1) >= 0
        return cls(outlines[kept], centres[kept] * mpp, region[order], cut, area, mpp)

    def __len__(self) -> int:
        return len(self.outlines)

    @cached_property
    def tree(self) -> KDTree:
        """A search tree of the centres. A third axis keeps regions apart, so neighbours share a region."""
        return KDTree(np.column_stack([self.centres_um, self.region * REGIONS_APART_UM]))

    def lengths(self, pairs: np.ndarray) -> np.ndarray:
        """The distance in microns between each pair of nuclei."""
        return np.linalg.norm(self.centres_um[pairs[:, 0]] - self.centres_um[pairs[:, 1]], axis=1)


def find_nuclei(case: Case, settings: MorphometrySettings) -> tuple[Nuclei, int]:
    """The nuclei to measure, and how many outlines were too small or too large to be one."""
    mpp, image = case.slide.require_mpp(), shapely.box(*case.extent.corners)
    shapes = _nucleus_shapes(case, settings)
    area = _regions(case, settings, image) & _searched(case, settings, shapes, image)
    area -= shapely.union_all(labelled(case, settings, "areas", "ignore", "ignore*")["geometry"].to_numpy())
    outlines = _largest_parts(shapes["geometry"].to_numpy())
    sizes, bounds = shapely.area(outlines) * mpp**2, shapely.bounds(outlines) * mpp
    plausible = (settings.smallest_um2 <= sizes) & (sizes <= settings.largest_um2)
    plausible &= (bounds[:, 2:] - bounds[:, :2]).max(axis=1) <= LONGEST_UM
    if not plausible.any():
        raise Exclude("no outline has the size of a nucleus; check mpp, smallest_um2 and largest_um2")
    nuclei = Nuclei.within(outlines[plausible], area, image, mpp)
    if not len(nuclei):
        raise Exclude("no nucleus lies in the regions")
    if len(nuclei) > MOST_NUCLEI:
        raise UserError(
            f"{len(nuclei):,} nuclei lie in the regions, and the limit is {MOST_NUCLEI:,} a row. "
            "Give the slide several rows, each with its own `slide_id` and `region`."
        )
    return nuclei, int((~plausible).sum())


def _nucleus_shapes(case: Case, settings: MorphometrySettings) -> pd.DataFrame:
    shapes = labelled(case, settings, "areas", *(settings.nuclei or DEFAULT_LABELS))
    if "nucleus" in shapes:
        cells = shapes if settings.nuclei else case.annotations.shapes
        cells = cells[cells["nucleus"].notna()]
        shapes = pd.concat([shapes[shapes["nucleus"].isna()], cells.assign(geometry=cells["nucleus"])])
    if shapes.empty and settings.nuclei:
        raise Exclude(f"no outline is labelled {listed(settings.nuclei)}")
    if shapes.empty:
        raise Exclude("no outlines of nuclei; name their label with nuclei=[LABEL]")
    return shapes


def _regions(case: Case, settings: MorphometrySettings, image: shapely.Geometry) -> shapely.Geometry:
    if settings.regions is None or label_key(settings.regions) == "none":
        return image
    regions = labelled(case, settings, "areas", settings.regions)
    if regions.empty:
        raise Exclude(f"no '{settings.regions}' outline; regions=none takes the whole image")
    return shapely.union_all(regions["geometry"].to_numpy())


def _searched(
    case: Case, settings: MorphometrySettings, nuclei: pd.DataFrame, image: shapely.Geometry
) -> shapely.Geometry:
    """The area in which nuclei were outlined. Elsewhere, their absence would be mistaken for empty space."""
    shapes, files, class_map = case.annotations.shapes, set(nuclei["file"].unique()), class_map_for(settings)
    own = {label_key(label) for label in settings.nuclei or DEFAULT_LABELS}
    regions = [label for label in shapes["label"].unique() if is_region(class_map.target(label))]
    is_marking = shapes["label"].isin(regions)
    marked = of_kind(shapes[is_marking], "areas")
    if files.isdisjoint(marked["file"]):  # a file of nothing but regions serves those that have none
        files = set(marked["file"]) - set(shapes["file"][~is_marking].unique())

    def is_for_nuclei(label: str, file: int) -> bool:
        scope = {label_key(class_map.target(name)) for name in region_scope(class_map.target(label))}
        return bool(own & scope) if scope else file in files

    outlines = [row.geometry for row in marked.itertuples() if is_for_nuclei(row.label, row.file)]
    if outlines:
        return shapely.union_all(outlines)
    is_drawn = not (nuclei["origin"] == "predicted").any()
    if is_drawn and case.slide.whole_slide and case.reading.unmarked != "background":
        lacking = "no region of interest says where every nucleus was outlined"
        if case.reading.unmarked == "unknown":
            raise Exclude(f"unmarked=unknown, and {lacking}")
        raise UserError(
            f"On this whole slide {lacking}. Draw one, or say with unmarked=background that all were outlined."
        )
    return image


def _largest_parts(outlines: np.ndarray) -> np.ndarray:
    parts, source = polygon_parts(outlines)
    return parts[pd.Series(shapely.area(parts)).groupby(source).idxmax().to_numpy(int)]
