"""The observers' table and the model's manifest, checked against the cohort."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from lobule.analyses.findings import Exclude
from lobule.analyses.grading import GradingSettings
from lobule.analyses.grading.lesions import as_grades
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.readers import read_readers
from lobule.errors import UserError, listed
from lobule.evaluation.grades import PERCENTILE, read_percentile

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
