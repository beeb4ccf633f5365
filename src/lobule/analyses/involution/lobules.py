"""One slide's lobules, given or found, each with its measures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.analyses.findings import Exclude
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.measures import Measures, measure_lobule
from lobule.analyses.involution.outlines import circle_area, lobular_outlines
from lobule.analyses.involution.tissues import BORDER, CLASSES, EPITHELIUM, Tissues
from lobule.analyses.review import review_of
from lobule.analyses.slides import labelled, renaming
from lobule.annotations.geometry import moved
from lobule.cohort.cases import Case

LOBULE = "lobule"
MOST_UNREVIEWED = 0.1
# Nests of carcinoma with a speck of such stroma among them have less; tightly packed acini have over twice this.
MOST_EPITHELIUM_TO_STROMA = 9.0


class Lobule(NamedTuple):
    id: str
    outline: Geometry
    """In level-0 pixels."""
    measures: Measures


class SlideLobules(NamedTuple):
    given: bool
    lobules: list[Lobule]
    left_out: dict[str, str]
    """Reasons, by the lobule's id."""
    labels: set[str]


def tissues_of(case: Case, settings: InvolutionSettings) -> Tissues:
    return Tissues(labelled(case, settings, "areas", *CLASSES, BORDER), case.slide.require_mpp())


def lobules_of(case: Case, regions: pd.DataFrame | None, settings: InvolutionSettings) -> SlideLobules:
    """Without `regions` the lobules are found."""
    tissues, mpp = tissues_of(case, settings), case.slide.require_mpp()
    if not len(tissues.of(EPITHELIUM)):
        raise Exclude(f"no area is labelled {EPITHELIUM}")
    outlines = lobular_outlines(tissues, settings.widest_acinus_um, settings.gap_um)
    if regions is None:
        # A prediction has many specks, which can't hold enough acini to be worth measuring.
        outlines = outlines[shapely.area(outlines) > settings.fewest_acini * settings.smallest_acinus_um2]
    extent, reviewed = shapely.box(*case.extent.corners), _reviewed(case, settings, given=regions is not None)
    result = SlideLobules(regions is not None, [], {}, set(tissues.labels))
    for name, region, body in _found(outlines, mpp) if regions is None else _given(regions, outlines, mpp):
        outline = moved(region, 0, 1 / mpp)
        # The other cores of a tissue microarray are other patients'.
        if case.entry.region and not extent.intersects(outline.centroid):
            continue
        measures = measure_lobule(
            tissues, region, body, settings.smallest_acinus_um2, settings.large_lumen_um2
        )
        if regions is None and not _is_lobule(measures, settings):
            continue
        judged = outline if body.is_empty else moved(body, 0, 1 / mpp)
        if (judged - reviewed).area > MOST_UNREVIEWED * judged.area:
            result.left_out[name] = "over a tenth of it is ignored, or outside what was reviewed"
        elif not measures.tdlu_area_um2:
            result.left_out[name] = "it holds no epithelium or intralobular stroma"
        else:
            result.lobules.append(Lobule(name, outline, measures))
    return result


def _found(outlines: np.ndarray, mpp: float) -> Iterator[tuple[str, Geometry, Geometry]]:
    """Named by place: a running number could be taken for that of a lobule which somebody has read."""
    for outline in sorted(outlines, key=lambda outline: (outline.centroid.y, outline.centroid.x)):
        yield f"at-{outline.centroid.x / mpp:.0f}-{outline.centroid.y / mpp:.0f}", outline, outline


def _given(
    regions: pd.DataFrame, outlines: np.ndarray, mpp: float
) -> Iterator[tuple[str, Geometry, Geometry]]:
    tree = shapely.STRtree(outlines)
    for name, region in zip(regions["id"], moved(regions["geometry"].to_numpy(), 0, mpp), strict=True):
        yield name, region, region & shapely.union_all(outlines[tree.query(region, "intersects")])


def _is_lobule(measures: Measures, settings: InvolutionSettings) -> bool:
    return (
        measures.acini_count >= settings.fewest_acini
        and measures.mean_acinus_area_um2 <= circle_area(settings.widest_acinus_um)
        and measures.epithelium_to_stroma <= MOST_EPITHELIUM_TO_STROMA
    )


def _reviewed(case: Case, settings: InvolutionSettings, given: bool) -> Geometry:
    """Where every acinus was outlined. A lobule that was `given` is taken to be, unless unmarked=unknown."""
    unmarked = case.reading.unmarked or ("background" if given else None)
    epithelium = labelled(case, settings, "areas", EPITHELIUM)
    review = review_of(case, case.annotations, renaming(settings, EPITHELIUM), epithelium, "areas", unmarked)
    if unmarked == "unknown" and review.complete.is_empty:
        raise Exclude("unmarked=unknown, and no region of interest says where every acinus was outlined")
    # Not `complete`, which may be cut to the tissue that was found, and fat looks like glass.
    return review.searched[1]
