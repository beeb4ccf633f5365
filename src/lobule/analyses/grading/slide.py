"""Everyone's grades for one slide."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from lobule.analyses.findings import Exclude
from lobule.analyses.grading import GradingSettings
from lobule.analyses.grading.lesions import areas_of
from lobule.analyses.grading.sources import ANNOTATIONS, MODEL, Sources, percentile_of
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation.grades import match_lesions

READ = ["object_id", "reader", "label"]


@dataclass(frozen=True)
class Graded:
    lesions: pd.DataFrame
    """`object_id`, `geometry`, `area_um2`, and for those that the model graded `iou` and its probabilities."""
    reads: pd.DataFrame
    """`object_id` is empty for a grade of the whole slide."""
    percentile: float


def grade_slide(case: Case, sources: Sources, settings: GradingSettings) -> Graded:
    areas, entry = areas_of(case, settings), case.entry
    own = areas.dropna(subset="grade")
    if sources.predicted and not sources.alone:
        entry = sources.prediction_for(entry)
        predicted = areas_of(Case(entry, case.reading), settings).dropna(subset="grade")
    else:
        is_predicted = (own["origin"] == "predicted") | sources.alone
        own, predicted = own[~is_predicted], own[is_predicted]
    if sources.readers:
        reads = _observed(case, areas, sources)
    else:
        reads = pd.DataFrame({"object_id": own["id"], "reader": ANNOTATIONS, "label": own["grade"]})
    if reads.empty and predicted.empty:
        labels = listed(case.annotations.labels()) or "none"
        raise Exclude(f"no lesion has a grade of {listed(settings.order)}; its labels are {labels}")

    drawn = areas.loc[areas["id"].isin(reads["object_id"]), ["id", "geometry"]]
    if not (reads["object_id"] == "").any() and sources.predicted and not sources.alone:
        # A model grades every outline that it is given. One that no observer graded may be a normal duct.
        copies = match_lesions(areas.drop(drawn.index), predicted).query("iou > 0.999")
        predicted = predicted.drop(predicted.index[copies["predicted"]])
        if reads.empty and predicted.empty:
            raise Exclude("no observer graded any of its outlines")
    found = _identified(predicted.reset_index(drop=True), drawn)
    probabilities = [f"p_{grade}" for grade in settings.order if f"p_{grade}" in found]
    lesions = pd.concat([drawn, found.loc[found["iou"].isna(), ["id", "geometry"]]])
    lesions = lesions.merge(found[["id", "iou", *probabilities]], on="id", how="left")
    area = shapely.area(lesions["geometry"].to_numpy()) * (case.slide.mpp or np.nan) ** 2
    by_model = pd.DataFrame({"object_id": found["id"], "reader": MODEL, "label": found["grade"]})
    return Graded(
        lesions.rename(columns={"id": "object_id"}).assign(area_um2=area),
        pd.concat([reads, by_model]),
        percentile_of(entry, settings),
    )


def _observed(case: Case, areas: pd.DataFrame, sources: Sources) -> pd.DataFrame:
    reads = sources.reads.get(match_key(case.entry.slide_id))
    if reads is None:
        return pd.DataFrame(columns=READ, dtype="str")
    ids = reads["object_id"].map(match_key).map({"": ""} | {match_key(name): name for name in areas["id"]})
    if len(lost := reads[ids.isna()]):
        raise UserError(
            f"{sources.readers}, rows {listed(lost['row'].unique())}: slide {case.entry.slide_id} has no lesion "
            f"{listed(lost['object_id'].unique())}. Use its outlines' ids: {listed(areas['id'], 3)}."
        )
    return reads.assign(object_id=ids)[READ]


def _identified(predicted: pd.DataFrame, drawn: pd.DataFrame) -> pd.DataFrame:
    """A match takes the drawn lesion's id. The rest keep theirs, marked if a drawn lesion has it too."""
    pairs = match_lesions(drawn, predicted).set_index("predicted")
    ids = predicted["id"].mask(predicted["id"].isin(drawn["id"]), predicted["id"] + " (predicted)")
    ids.iloc[pairs.index] = drawn["id"].to_numpy()[pairs["drawn"]]
    return predicted.assign(id=ids, iou=pairs["iou"])
