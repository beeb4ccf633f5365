"""A cohort's lobules and their measures. Lobules are either given as regions, or found from the tissue classes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.analyses.findings import Exclude, Excluded, require_within
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.measures import (
    BORDER,
    CLASSES,
    EPITHELIUM,
    MEASURES,
    MEASURES_NEEDING,
    LobuleMeasures,
    Tissues,
    circle_area,
    lobular_outlines,
    measure_lobule,
)
from lobule.analyses.slides import OpenCohort, class_map_for, labelled, review_of
from lobule.annotations.geometry import moved
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import read_manifest
from lobule.console import say
from lobule.errors import UserError, listed

LOBULE = "lobule"
MOST_UNREVIEWED = 0.1
# This keeps out nests of carcinoma with a speck of intralobular stroma among them. Even tightly packed acini have
# more than twice as much stroma as it asks for.
MOST_EPITHELIUM_TO_STROMA = 9.0
NO_REGIONS = f"it has no `{LOBULE}` regions, as other slides do; find=true finds lobules on all alike"
RANGES = {
    "smallest_acinus_um2": (0, 100_000),
    "large_lumen_um2": (0, math.inf),
    "widest_acinus_um": (0, 10_000),
    "gap_um": (0, 200),
    "fewest_acini": (0, 1000),
    "seed": (0, 2**32 - 1),
}
IDS = ["patient_id", "slide_id", "object_id"]


class Lobule(NamedTuple):
    """One measured lobule."""

    id: str
    outline: Geometry
    """In level-0 pixels."""
    measures: LobuleMeasures


class SlideLobules(NamedTuple):
    """A slide's lobules. `given` is false if they were found, and `labels` has the slide's tissue classes."""

    given: bool
    lobules: list[Lobule]
    left_out: dict[str, str]
    """Why each lobule was left out, by its id."""
    labels: set[str]


def with_demo_files(settings: InvolutionSettings, cohort: OpenCohort) -> InvolutionSettings:
    """The settings, with the demo's own regions and readers filled in if the cohort is the demo."""
    if not cohort.is_demo or settings.find or settings.regions:
        return settings
    from lobule.demo import ensure_manifest

    regions = ensure_manifest(cohort.folder, "lobules")
    readers = settings.readers or str(regions.with_name("lobule_readers.csv"))
    return replace(settings, regions=str(regions), readers=readers)


def measure_lobules(cohort: OpenCohort, settings: InvolutionSettings) -> pd.DataFrame:
    """Measure a cohort's lobules, and return a row for each.

    The columns are its ids, its centre and `outline` in level-0 pixels, and the nine measures.
    """
    require_within(settings, RANGES)
    regions_of = _region_reader(settings)
    slides = cohort.measure(lambda case: _lobules_of(case, regions_of(case), settings))
    # Chosen lobules and all lobules are different samples, so one cohort doesn't mix them.
    any_given = any(slide.given for _, slide in slides)
    rows = []
    for entry, slide in slides:
        ids = entry.patient_id, entry.slide_id
        if any_given and not slide.given:
            cohort.excluded.append(Excluded(*ids, NO_REGIONS))
            continue
        cohort.excluded += [Excluded(*ids, f"lobule {name}: {why}") for name, why in slide.left_out.items()]
        if not (slide.lobules or slide.left_out):
            cohort.excluded.append(Excluded(*ids, "no lobule was found"))
        for name, outline, measures in slide.lobules:
            rows.append(
                (*ids, name, round(outline.centroid.x), round(outline.centroid.y), *measures, outline)
            )
    if not rows:
        raise UserError(
            f"{cohort.inventory.cohort.path}: no lobule could be measured "
            f"({listed(dict.fromkeys(excluded.reason for excluded in cohort.excluded), 3)}). "
            "Lobules need areas labelled epithelium and intralobular stroma; `classes` renames other labels."
        )
    table = pd.DataFrame(rows, columns=[*IDS, "x", "y", *MEASURES, "outline"])
    return _without_unlabelled(table, [slide for _, slide in slides])


def _region_reader(settings: InvolutionSettings) -> Callable[[Case], pd.DataFrame | None]:
    manifest = read_manifest(Path(settings.regions)) if settings.regions else None
    files = {match_key(entry.slide_id): entry.annotations for entry in manifest.entries} if manifest else {}

    def regions_of(case: Case) -> pd.DataFrame | None:
        if settings.find:
            return None
        if manifest:
            if not (annotations := files.get(match_key(case.entry.slide_id))):
                raise Exclude(f"{manifest.path} has no annotations for this slide_id")
            case = Case(replace(case.entry, annotations=annotations), case.reading)
        regions = labelled(case, settings, "areas", LOBULE)
        if manifest and regions.empty:
            raise Exclude(f"its file in {manifest.path} has no area labelled {LOBULE}")
        return regions if len(regions) else None

    return regions_of


def _without_unlabelled(table: pd.DataFrame, slides: list[SlideLobules]) -> pd.DataFrame:
    """A class that no slide has was not looked for, so its measures are unknown rather than zero."""
    for label in sorted(MEASURES_NEEDING.keys() - set().union(*(slide.labels for slide in slides))):
        table[MEASURES_NEEDING[label]] = np.nan
        say(
            f"Warning  No area is labelled {label}, so {listed(MEASURES_NEEDING[label])} is missing. "
            "`classes` renames other labels.",
            style="yellow",
        )
    return table


def tissues_of(case: Case, settings: InvolutionSettings) -> Tissues:
    """Read a slide's tissue classes."""
    return Tissues(labelled(case, settings, "areas", *CLASSES, BORDER), case.slide.require_mpp())


def _lobules_of(case: Case, regions: pd.DataFrame | None, settings: InvolutionSettings) -> SlideLobules:
    """Measure the lobules in `regions` on one slide. If that is None, find the lobules first."""
    tissues, mpp = tissues_of(case, settings), case.slide.require_mpp()
    if not len(tissues.of(EPITHELIUM)):
        raise Exclude(f"no area is labelled {EPITHELIUM}")
    outlines = lobular_outlines(tissues, settings.widest_acinus_um, settings.gap_um)
    if regions is None:
        # A prediction has many specks, which can't hold enough acini to be worth measuring.
        outlines = outlines[shapely.area(outlines) > settings.fewest_acini * settings.smallest_acinus_um2]
    extent, reviewed = shapely.box(*case.extent.corners), _reviewed(case, settings, given=regions is not None)
    result = SlideLobules(regions is not None, [], {}, set(tissues.labels))
    for name, region, body in (
        _found_lobules(outlines, mpp) if regions is None else _given_lobules(regions, outlines, mpp)
    ):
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


def _found_lobules(outlines: np.ndarray, mpp: float) -> Iterator[tuple[str, Geometry, Geometry]]:
    """The id, region and body of each lobule that was found.

    The id is the lobule's position, since a running number could be mistaken for a lobule that somebody has read.
    """
    for outline in sorted(outlines, key=lambda outline: (outline.centroid.y, outline.centroid.x)):
        yield f"at-{outline.centroid.x / mpp:.0f}-{outline.centroid.y / mpp:.0f}", outline, outline


def _given_lobules(
    regions: pd.DataFrame, outlines: np.ndarray, mpp: float
) -> Iterator[tuple[str, Geometry, Geometry]]:
    tree = shapely.STRtree(outlines)
    for name, region in zip(regions["id"], moved(regions["geometry"].to_numpy(), 0, mpp), strict=True):
        yield name, region, region & shapely.union_all(outlines[tree.query(region, "intersects")])


def _is_lobule(measures: LobuleMeasures, settings: InvolutionSettings) -> bool:
    return (
        measures.acini_count >= settings.fewest_acini
        and measures.mean_acinus_area_um2 <= circle_area(settings.widest_acinus_um)
        and measures.epithelium_to_stroma <= MOST_EPITHELIUM_TO_STROMA
    )


def _reviewed(case: Case, settings: InvolutionSettings, given: bool) -> Geometry:
    """The area in which every acinus was outlined. Given lobules count as reviewed, unless unmarked=unknown."""
    unmarked = case.reading.unmarked or ("background" if given else None)
    epithelium = labelled(case, settings, "areas", EPITHELIUM)
    review = review_of(
        case, case.annotations, class_map_for(settings, EPITHELIUM), epithelium, "areas", unmarked
    )
    if unmarked == "unknown" and review.complete.is_empty:
        raise Exclude("unmarked=unknown, and no region of interest says where every acinus was outlined")
    # Not `complete`, which may be cut to the tissue that was found, and fat looks like glass.
    return review.searched[1]
