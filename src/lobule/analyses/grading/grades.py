"""Every observer's and the model's grades, for lesions and for patients."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.analyses.agreement.readers import label_indices
from lobule.analyses.findings import Exclude
from lobule.analyses.grading import GradingSettings
from lobule.analyses.slides import OpenCohort, labelled, open_cohort
from lobule.annotations.classes import is_region, label_key
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.readers import read_readers
from lobule.errors import UserError, listed
from lobule.evaluation.metrics import PERCENTILE, grade_at, grade_numbers, match_lesions, read_percentile

# A slide's lesions and their grades.


def areas_of(case: Case, settings: GradingSettings) -> pd.DataFrame:
    """The case's areas, with a `grade` where their label or their `grade` measurement gives one."""
    areas = of_kind(case.annotations.shapes, "areas")
    areas = areas[~areas["label"].map(is_region).to_numpy(bool)]
    areas = case.own(areas)
    by_label = labelled(case, settings, "areas", *settings.order).set_index("id")["label"]
    grades = areas["id"].map(by_label).astype("str")
    if "grade" in areas:
        given = areas["grade"][grades.isna()].dropna()
        text = given.map(lambda grade: f"{grade:g}" if isinstance(grade, float) else str(grade))
        text = text.replace(dict(zip(map(str, grade_numbers(settings.order)), settings.order, strict=True)))
        grades = grades.fillna(
            as_grades(text, settings, f"{case.annotations.title}: the measurement `grade`")
        )
    return areas.assign(grade=grades).reset_index(drop=True)


def as_grades(given: pd.Series, settings: GradingSettings, source: str) -> pd.Series:
    """Spelt as in `order`."""
    grades = given.map(label_key).map({label_key(grade): grade for grade in settings.order}).astype("str")
    if grades.isna().any():
        raise UserError(
            f"{source} has {listed(given[grades.isna()].unique())}, but the grades are {listed(settings.order)}. "
            "Leave a grade that wasn't given empty, or list the grades as order=[...]."
        )
    return grades


# The observers' table and the model's manifest, checked against the cohort.

MODEL, ANNOTATIONS = "model", "annotations"


@dataclass(frozen=True)
class Sources:
    cohort: OpenCohort
    readers: str | None
    reads: dict[str, pd.DataFrame]
    """By the slide's key."""
    predicted: dict[str, Entry]
    alone: bool
    """The predictions stand in for the cohort."""

    def prediction_for(self, entry: Entry) -> Entry:
        """The same image, with the model's shapes and columns."""
        found = self.predicted.get(match_key(entry.slide_id))
        if found is None or not found.annotations:
            raise Exclude("no prediction")
        if match_key(found.patient_id) != match_key(entry.patient_id):
            raise UserError(
                f"slide {entry.slide_id} is of patient {entry.patient_id}, but of {found.patient_id} in row "
                f"{found.row} of the predictions. Give predictions that were made from this cohort."
            )
        return replace(entry, annotations=found.annotations, extra=found.extra)


def open_sources(settings: GradingSettings) -> Sources:
    predictions = read_manifest(Path(settings.predictions)) if settings.predictions else None
    alone = predictions is not None and _stand_alone(predictions, settings)
    if alone:
        settings = replace(settings, cohort=settings.predictions)
    cohort = open_cohort(settings, "grades")
    readers = settings.readers or (str(cohort.folder / "grade_readers.csv") if cohort.is_demo else None)
    predicted = {match_key(entry.slide_id): entry for entry in predictions.entries} if predictions else {}
    reads = _reads(readers, cohort.inventory, settings) if readers else {}
    return Sources(cohort, readers, reads, predicted, alone)


def percentile_of(entry: Entry, settings: GradingSettings) -> float:
    return read_percentile(
        entry.extra.get(PERCENTILE) if settings.percentile is None else settings.percentile
    )


def _stand_alone(predictions: Cohort, settings: GradingSettings) -> bool:
    """Whether nobody drew lesions: the cohort has no annotations, or there is none and these aren't the demo's."""
    if settings.cohort:
        return not any(entry.annotations for entry in read_manifest(Path(settings.cohort)).entries)
    return not any(str(entry.extra.get("synthetic")).lower() == "true" for entry in predictions.entries)


def _reads(path: str, inventory: Inventory, settings: GradingSettings) -> dict[str, pd.DataFrame]:
    reads = read_readers(path)
    reads["label"] = as_grades(reads["label"], settings, path)
    taken = {
        MODEL,
        "patient_id",
        "slide_id",
        "object_id",
        "consensus",
        "lesions",
        "area_um2",
        "iou",
        "percentile",
    }
    if clash := [name for name in reads["reader"].unique() if match_key(name) in taken]:
        raise UserError(
            f"{path}: '{clash[0]}' can't be an observer's name. Rename or remove it; a model's grades are "
            "given as predictions=MANIFEST."
        )
    by_slide = dict(list(reads.groupby(reads["slide_id"].map(match_key))))
    slides = {match_key(entry.slide_id): entry.slide_id for entry in inventory.cohort.entries}
    if strangers := [rows.iloc[0] for key, rows in by_slide.items() if key not in slides]:
        raise UserError(
            f"{path}, rows {listed(read['row'] for read in strangers)}: {inventory.cohort.path} has no slide "
            f"{listed(read['slide_id'] for read in strangers)}. Correct or remove these rows. Its slides are "
            f"{listed(slides.values(), 3)}."
        )
    return by_slide


# Everyone's grades for one slide.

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


# From lesions' grades to patients'.


def patient_reads(reads: pd.DataFrame, percentiles: pd.Series, order: list[str]) -> pd.DataFrame:
    """An observer's grade is their highest. The model's is at its percentile of all the lesions it graded."""
    rows = []
    for (patient, reader), grades in label_indices(reads["label"], order).groupby(
        [reads["patient_id"], reads["reader"]]
    ):
        grade = grade_at(np.bincount(grades), percentiles[patient]) if reader == MODEL else grades.max()
        rows.append((patient, "", "", reader, order[grade]))
    return pd.DataFrame(rows, columns=["patient_id", "slide_id", "object_id", "reader", "label"])
