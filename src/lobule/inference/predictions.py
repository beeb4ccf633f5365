"""A slide's prediction on disk, as one more row of a manifest."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lobule.annotations import write_geojson
from lobule.cohort import probabilities
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.frame import Window
from lobule.inference.model import Model
from lobule.inference.patches import classify_image
from lobule.inference.windows import predict_slide
from lobule.tasks.base import ImageTask


def write_prediction(
    model: Model, case: Case, folder: Path, wanted: Callable[[Window], bool] | None = None
) -> Entry:
    """The case's row with its label, or its annotations, replaced by the predicted ones. Files go in `folder`."""
    if isinstance(model.task, ImageTask):
        return model.task.labelled(
            case.entry, classify_image(model, case), model.card.plan, model.card.shares
        )
    stem = file_stem(case.entry.slide_id)
    shapes, scores = folder / f"{stem}.geojson", folder / f"{stem}.probabilities.tif"
    write_geojson(shapes, predict_slide(model, case, scores, wanted), case.slide)
    extra: dict = {**case.entry.extra, probabilities.COLUMN: scores}
    return replace(case.entry, annotations=(shapes,), extra=extra)
