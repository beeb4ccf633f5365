"""Collecting the observers' and the model's grades, for each lesion and for each patient."""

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

MODEL, ANNOTATIONS = "model", "annotations"
# The model's grade for a patient in whom it found nothing.
NO_LESION = "no lesion"
READ_COLUMNS = ["object_id", "reader", "label"]


@dataclass(frozen=True)
class GradeSources:
    """Where the grades come from: the cohort, the observers' table and the manifest of predictions."""

    cohort: OpenCohort
    readers: str | None
    reads: dict[str, pd.DataFrame]
    """The observers' rows for each slide, by the `match_key` of its id."""
    predicted: dict[str, Entry]
    predictions_only: bool
    """Whether nobody drew lesions, so that the predictions serve as the cohort."""

    def prediction_for(self, entry: Entry) -> Entry:
        """The manifest entry of the same image, but with the model's annotation files and columns."""
        found = self.predicted.get(match_key(entry.slide_id))
        if found is None or not found.annotations:
            raise Exclude("no prediction")
        if match_key(found.patient_id) != match_key(entry.patient_id):
            raise UserError(
                f"slide {entry.slide_id} is of patient {entry.patient_id}, but of {found.patient_id} in row "
                f"{found.row} of the predictions. Give predictions that were made from this cohort."
            )
        return replace(entry, annotations=found.annotations, extra=found.extra)


def open_sources(settings: GradingSettings) -> GradeSources:
    """Open the cohort, the observers' table and the predictions, and check that they fit each other."""
    predictions = read_manifest(Path(settings.predictions)) if settings.predictions else None
    alone = predictions is not None and _stand_alone(predictions, settings)
    if alone:
        settings = replace(settings, cohort=settings.predictions)
    cohort = open_cohort(settings, "grades")
    readers = settings.readers or (str(cohort.folder / "grade_readers.csv") if cohort.is_demo else None)
    predicted = {match_key(entry.slide_id): entry for entry in predictions.entries} if predictions else {}
    reads = _reads(readers, cohort.inventory, settings) if readers else {}
    return GradeSources(cohort, readers, reads, predicted, alone)


def _percentile_of(entry: Entry, settings: GradingSettings) -> float:
    """The percentile of lesions that gives a patient's grade: from the settings, else from the predictions."""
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
    reads["label"] = _as_grades(reads["label"], settings, path)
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
        "model_rank",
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


@dataclass(frozen=True)
class SlideGrades:
    """One slide's lesions, and every reader's grades for them."""

    lesions: pd.DataFrame
    """`object_id`, `geometry`, `area_um2`, and for those that the model graded `iou` and its probabilities."""
    reads: pd.DataFrame
    """`object_id` is empty for a grade of the whole slide."""
    percentile: float


def grade_slide(case: Case, sources: GradeSources, settings: GradingSettings) -> SlideGrades:
    """Collect one slide's grades, and match the model's lesions to the drawn ones by overlap."""
    areas, entry = _graded_areas(case, settings), case.entry
    own = areas.dropna(subset="grade")
    if sources.predicted and not sources.predictions_only:
        entry = sources.prediction_for(entry)
        predicted = _graded_areas(Case(entry, case.reading), settings).dropna(subset="grade")
    else:
        is_predicted = (own["origin"] == "predicted") | sources.predictions_only
        own, predicted = own[~is_predicted], own[is_predicted]
    if sources.readers:
        reads = _observers_reads(case, areas, sources)
    else:
        reads = pd.DataFrame({"object_id": own["id"], "reader": ANNOTATIONS, "label": own["grade"]})
    if reads.empty and predicted.empty:
        labels = listed(case.annotations.labels()) or "none"
        raise Exclude(f"no lesion has a grade of {listed(settings.order)}; its labels are {labels}")

    drawn = areas.loc[areas["id"].isin(reads["object_id"]), ["id", "geometry"]]
    if not (reads["object_id"] == "").any() and sources.predicted and not sources.predictions_only:
        # A model grades every outline that it is given. One that no observer graded may be a normal duct.
        copies = match_lesions(areas.drop(drawn.index), predicted).query("iou > 0.999")
        predicted = predicted.drop(predicted.index[copies["predicted"]])
        if reads.empty and predicted.empty:
            raise Exclude("no observer graded any of its outlines")
    found = _with_matched_ids(predicted.reset_index(drop=True), drawn)
    probabilities = [f"p_{grade}" for grade in settings.order if f"p_{grade}" in found]
    lesions = pd.concat([drawn, found.loc[found["iou"].isna(), ["id", "geometry"]]])
    lesions = lesions.merge(found[["id", "iou", *probabilities]], on="id", how="left")
    area = shapely.area(lesions["geometry"].to_numpy()) * (case.slide.mpp or np.nan) ** 2
    by_model = pd.DataFrame({"object_id": found["id"], "reader": MODEL, "label": found["grade"]})
    return SlideGrades(
        lesions.rename(columns={"id": "object_id"}).assign(area_um2=area),
        pd.concat([reads, by_model]),
        _percentile_of(entry, settings),
    )


def _observers_reads(case: Case, areas: pd.DataFrame, sources: GradeSources) -> pd.DataFrame:
    reads = sources.reads.get(match_key(case.entry.slide_id))
    if reads is None:
        return pd.DataFrame(columns=READ_COLUMNS, dtype="str")
    ids = reads["object_id"].map(match_key).map({"": ""} | {match_key(name): name for name in areas["id"]})
    if len(lost := reads[ids.isna()]):
        raise UserError(
            f"{sources.readers}, rows {listed(lost['row'].unique())}: slide {case.entry.slide_id} has no lesion "
            f"{listed(lost['object_id'].unique())}. Use its outlines' ids: {listed(areas['id'], 3)}."
        )
    return reads.assign(object_id=ids)[READ_COLUMNS]


def _with_matched_ids(predicted: pd.DataFrame, drawn: pd.DataFrame) -> pd.DataFrame:
    """Give each predicted lesion the id of the drawn one that it matches, and their `iou`.

    The others keep their own ids, with a suffix if a drawn lesion has the same id.
    """
    pairs = match_lesions(drawn, predicted).set_index("predicted")
    ids = predicted["id"].mask(predicted["id"].isin(drawn["id"]), predicted["id"] + " (predicted)")
    ids.iloc[pairs.index] = drawn["id"].to_numpy()[pairs["drawn"]]
    return predicted.assign(id=ids, iou=pairs["iou"])


def patient_reads(
    reads: pd.DataFrame, percentiles: pd.Series, order: list[str], has_model: bool
) -> pd.DataFrame:
    """Each reader's grade for each patient in `percentiles`.

    An observer's is the highest that they gave. The model's is that of the lesion at the patient's percentile. If it
    graded none of a patient's lesions its grade is NO_LESION, since leaving that patient out would hide the miss.
    """
    rows = []
    for (patient, reader), grades in label_indices(reads["label"], order).groupby(
        [reads["patient_id"], reads["reader"]]
    ):
        grade = grade_at(np.bincount(grades), percentiles[patient]) if reader == MODEL else grades.max()
        rows.append((patient, "", "", reader, order[grade]))
    if has_model:
        missed = percentiles.index.difference(reads.loc[reads["reader"] == MODEL, "patient_id"])
        rows += [(patient, "", "", MODEL, NO_LESION) for patient in missed]
    return pd.DataFrame(rows, columns=["patient_id", "slide_id", "object_id", "reader", "label"])


def _graded_areas(case: Case, settings: GradingSettings) -> pd.DataFrame:
    """A slide's outlines, with a `grade` wherever their label or their measurement `grade` gives one."""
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
            _as_grades(text, settings, f"{case.annotations.title}: the measurement `grade`")
        )
    return areas.assign(grade=grades).reset_index(drop=True)


def _as_grades(given: pd.Series, settings: GradingSettings, source: str) -> pd.Series:
    """Spell the given grades as `order` does, and raise `UserError` for any that it doesn't list."""
    grades = given.map(label_key).map({label_key(grade): grade for grade in settings.order}).astype("str")
    if grades.isna().any():
        raise UserError(
            f"{source} has {listed(given[grades.isna()].unique())}, but the grades are {listed(settings.order)}. "
            "Leave a grade that wasn't given empty, or list the grades as order=[...]."
        )
    return grades
