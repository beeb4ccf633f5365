"""A cohort's lobules, as one table."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.analyses.findings import Exclude, Excluded
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.levels import IDS
from lobule.analyses.involution.lobules import LOBULE, SlideLobules, lobules_of
from lobule.analyses.involution.measures import MEASURES, NEEDS
from lobule.analyses.ranges import require_within
from lobule.analyses.slides import OpenCohort, labelled
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import read_manifest
from lobule.console import say
from lobule.errors import UserError, listed

NO_REGIONS = f"it has no `{LOBULE}` regions, as other slides do; find=true finds lobules on all alike"
RANGES = {
    "smallest_acinus_um2": (0, 100_000),
    "large_lumen_um2": (0, math.inf),
    "widest_acinus_um": (0, 10_000),
    "gap_um": (0, 200),
    "fewest_acini": (0, 1000),
    "seed": (0, 2**32 - 1),
}


def with_demo_files(settings: InvolutionSettings, cohort: OpenCohort) -> InvolutionSettings:
    """On the demo, its own regions and readers stand in for those that aren't given."""
    if not cohort.is_demo or settings.find or settings.regions:
        return settings
    from lobule.demo import ensure_manifest

    regions = ensure_manifest(cohort.folder, "lobules")
    readers = settings.readers or str(regions.with_name("lobule_readers.csv"))
    return replace(settings, regions=str(regions), readers=readers)


def survey_lobules(cohort: OpenCohort, settings: InvolutionSettings) -> pd.DataFrame:
    """A row per lobule: its ids, its centre and `outline` in level-0 pixels, and the nine measures."""
    require_within(settings, RANGES)
    regions_of = _region_reader(settings)
    slides = cohort.measure(lambda case: lobules_of(case, regions_of(case), settings))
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
    for label in sorted(NEEDS.keys() - set().union(*(slide.labels for slide in slides))):
        table[NEEDS[label]] = np.nan
        say(
            f"Warning  No area is labelled {label}, so {listed(NEEDS[label])} is missing. "
            "`classes` renames other labels.",
            style="yellow",
        )
    return table
