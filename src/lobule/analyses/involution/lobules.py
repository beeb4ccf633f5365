"""A cohort's lobules, given or found, with their measures and their levels of involution."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
import yaml
from shapely import Geometry

from lobule.analyses.findings import Exclude, Excluded, require_within
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.measures import (
    BORDER,
    CLASSES,
    EPITHELIUM,
    MEASURES,
    NEEDS,
    Measures,
    Tissues,
    circle_area,
    lobular_outlines,
    measure_lobule,
)
from lobule.analyses.slides import OpenCohort, labelled, renaming, review_of
from lobule.annotations.geometry import moved
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import read_manifest
from lobule.cohort.own_split import TEST
from lobule.cohort.readers import read_readers
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.evaluation.readers import MISSING, consensus
from lobule.settings import Consensus
from lobule.study import shipped, study_root
from lobule.tabular.model import TabularCard, TabularModel, build_estimator

# One slide's lobules, given or found, each with its measures.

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


# Readers' levels for the lobules, their consensus, and the forest that learns it.

LEVELS, UNGRADABLE = [str(level) for level in range(6)], "ungradable"
IDS = ["patient_id", "slide_id", "object_id"]
FOREST_FILE = "model/involution_forest.yaml"


class Read(NamedTuple):
    lobules: pd.DataFrame
    """Without the ungradable, and with the consensus as `level` where anybody read them."""
    reads: pd.DataFrame
    """Of those lobules: their ids, `reader` and `label`."""


def with_levels(lobules: pd.DataFrame, path: str, cohort: OpenCohort) -> Read:
    """What is left out is added to `cohort.excluded`."""
    reads = _reads(path)
    rows = {_key(*ids): row for row, *ids in lobules[IDS[1:]].itertuples()}
    reads["lobule"] = [rows.get(_key(*ids), MISSING) for ids in reads[IDS[1:]].itertuples(index=False)]
    if (reads["lobule"] == MISSING).all():
        raise UserError(
            f"{path}: no read is of a measured lobule. Its object_id has {listed(reads['object_id'].unique(), 3)}; "
            f"the lobules are {listed(lobules['object_id'], 3)}. Give the regions that were read as `regions`."
        )
    cohort.excluded += _unmatched(reads[reads["lobule"] == MISSING], cohort)
    reads = reads[reads["lobule"] != MISSING]
    refused = reads[reads["label"] == UNGRADABLE].groupby("lobule")["reader"].agg(listed)
    for (patient, slide, name), readers in zip(
        lobules.loc[refused.index, IDS].to_numpy(), refused, strict=True
    ):
        cohort.excluded.append(Excluded(patient, slide, f"lobule {name}: {UNGRADABLE} to {readers}"))
    reads = reads[~reads["lobule"].isin(refused.index)]
    if reads.empty:
        raise UserError(
            f"{path}: every lobule that was read is {UNGRADABLE} to somebody. Leave `readers` out."
        )
    wide = reads.pivot(index="lobule", columns="reader", values="label").astype(float).fillna(MISSING)
    agreed = pd.Series(consensus(wide.to_numpy(int), len(LEVELS), Consensus.mean), wide.index, "Int64")
    kept = lobules.drop(refused.index).assign(level=agreed)
    return Read(kept, reads[["lobule", "reader", "label"]].join(lobules[IDS], on="lobule"))


def forest_levels(
    lobules: pd.DataFrame, training: pd.DataFrame, features: list[str], folds: Mapping[str, str], seed: int
) -> pd.Series:
    """Each lobule's level by a forest that saw no patient of its fold, and no sealed patient."""
    own = study_root() / "conf" / FOREST_FILE
    description = yaml.safe_load((own if own.is_file() else shipped("conf") / FOREST_FILE).read_bytes())
    forest = build_estimator(description["model"]["network"], seed)
    card = TabularCard("involution_forest", "level", features, LEVELS)
    training = training[training["level"].notna()]
    levels = pd.Series(pd.NA, lobules.index, "Int64")
    for fold, held_out in lobules.groupby(lobules["patient_id"].map(folds)):
        rows = training[~training["patient_id"].map(folds).isin([fold, TEST])]
        if len(rows):
            model = TabularModel.fit(card, forest, rows, rows["level"].to_numpy(int))
            levels[held_out.index] = np.argmax(model.probabilities(held_out), axis=1)
    return levels


def _key(slide: str, name: str) -> tuple[str, str]:
    return match_key(slide), match_key(name)


def _reads(path: str) -> pd.DataFrame:
    reads = read_readers(path)
    reads["label"] = reads["label"].map(match_key)
    if len(wrong := reads[~reads["label"].isin([*LEVELS, UNGRADABLE])]):
        raise UserError(
            f"{path}, row {listed(sorted(set(wrong['row'])))}: {listed(wrong['label'].unique())} is not a level. "
            f"Write 0 to 5 or {UNGRADABLE}, or leave the cell blank."
        )
    return reads


def _unmatched(reads: pd.DataFrame, cohort: OpenCohort) -> list[Excluded]:
    """Slides that weren't opened are listed already, and nothing is said of a sealed patient's reads."""
    patients = {match_key(entry.slide_id): entry.patient_id for entry in cohort.entries}
    unopened = {match_key(entry.slide_id) for entry in cohort.inventory.cohort.entries} - patients.keys()
    return [
        Excluded(
            patients.get(match_key(slide), ""), slide, f"lobule {name}: read, but not among those measured"
        )
        for slide, name in reads[IDS[1:]].drop_duplicates().to_numpy()
        if match_key(slide) not in unopened
    ]


# A cohort's lobules, as one table.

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
