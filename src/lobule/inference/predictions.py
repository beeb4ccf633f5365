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
from lobule.inference.windows import predict_slide


def prediction_entry(entry: Entry, folder: Path, model: Path | None = None) -> Entry:
    """The row with its annotations replaced by the predicted ones in `folder`."""
    stem = file_stem(entry.slide_id)
    extra: dict = {
        **entry.extra,
        probabilities.COLUMN: folder / f"{stem}.probabilities.tif",
        "model": model or "",
    }
    return replace(entry, annotations=(folder / f"{stem}.geojson",), extra=extra)


def write_prediction(
    model: Model, case: Case, folder: Path, wanted: Callable[[Window], bool] | None = None
) -> Entry:
    entry = prediction_entry(case.entry, folder)
    shapes = predict_slide(model, case, Path(entry.extra[probabilities.COLUMN]), wanted)
    write_geojson(entry.annotations[0], shapes, case.slide)
    return entry
