"""A slide's prediction on disk: its shapes, maps and overlay, and its row of a manifest."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lobule.annotations import write_geojson
from lobule.annotations.writing import ShapeSpool, write_with_copy
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.inference.chain import Chain
from lobule.inference.maps import LABELS, PROBABILITIES, SUFFIXES, UNCERTAINTY
from lobule.inference.measurements import measure
from lobule.inference.overlay import write_overlay
from lobule.inference.predictor import Predictor
from lobule.inference.windows import InferenceRegion, Progress, image_scores
from lobule.jobs.pool import Mapper, release_freed_memory
from lobule.tables import column_name
from lobule.tasks.base import ImageTask, RegionTask, ShapeTask
from lobule.threads import thread_map

OWN_COLUMNS = re.compile(
    rf"({'|'.join(SUFFIXES)})(_\d+_.*)?|shapes|overlay|model|uncertainty|percentile|threshold_.+"
)


@dataclass(frozen=True)
class Outputs:
    """What is written besides the GeoJSON. `in_full` adds Parquet, label maps, an overlay and measurements."""

    in_full: bool = True
    probabilities: bool = False
    uncertainty: bool = False


FOR_SCORING = Outputs(in_full=False, probabilities=True)


def predicted_row(entry: Entry) -> Entry:
    """The row without its annotations, and without what an earlier prediction left in it."""
    extra = {key: value for key, value in entry.extra.items() if not OWN_COLUMNS.fullmatch(key)}
    return replace(entry, annotations=(), proposed_regions=(), extra=extra)


class Prediction(NamedTuple):
    """A slide's row with its predicted label and files, and its measurements if its outputs are in full."""

    entry: Entry
    measurements: dict[str, float | None]


def classified_together(
    stages: Sequence[Predictor], regions: Sequence[InferenceRegion], uncertainty: bool = False
) -> Sequence[np.ndarray | None]:
    """For a lone classifier of images, the scores of several from shared batches. Otherwise None for each."""
    if len(regions) > 1 and len(stages) == 1 and isinstance(stages[0].task, ImageTask):
        # If one is at fault, it fails again when it is predicted alone, and the others are spared.
        with suppress(Exception):
            return image_scores(stages[0], regions, uncertainty)
    return [None] * len(regions)


def write_prediction(
    stages: Sequence[Predictor],
    region: InferenceRegion,
    folder: Path,
    outputs: Outputs,
    mapper: Mapper,
    scores: np.ndarray | None,
    regions: pd.DataFrame | None = None,
    progress: Progress = lambda _: None,
) -> Prediction:
    """Predict one slide into `folder`.

    Args:
        mapper: Spreads the slide's parts over the workers.
        scores: The slide's, from `classified_together`.
        regions: Outlines to write among the predicted shapes, which say where the models searched.
    """
    case, files = region.case, {}
    stem = file_stem(case.entry.slide_id)
    mapped = [
        n for n, stage in enumerate(stages) if isinstance(stage.task, ShapeTask) and stage.task.spec.averages
    ]

    def map_paths(position: int) -> dict[str, Path]:
        stage = stages[position]
        wanted = {
            LABELS: outputs.in_full and isinstance(stage.task, RegionTask),
            PROBABILITIES: outputs.probabilities,
            UNCERTAINTY: outputs.uncertainty,
        }
        name = f"{position + 1}_{column_name(file_stem(stage.name))}" if len(mapped) > 1 else ""
        kinds = [kind for kind in wanted if wanted[kind] and position in mapped]
        paths = {kind: folder / ".".join(filter(None, (stem, name, SUFFIXES[kind]))) for kind in kinds}
        files.update({"_".join(filter(None, (kind, name))): path for kind, path in paths.items()})
        return paths

    # Only scoring reads candidates, and a whole slide has millions.
    may_be_scored = bool(case.entry.annotations) or not case.slide.whole_slide
    chain = Chain(stages, region, map_paths, outputs.uncertainty, progress, None, mapper, may_be_scored)
    shapes = ShapeSpool(folder, case.slide) if chain.streams else None
    if shapes:
        folder.mkdir(parents=True, exist_ok=True)
        if regions is not None:
            shapes.add(regions)
        for batch in chain.batches():
            shapes.add(batch)
    entry, writers = chain.classify_image(predicted_row(case.entry), scores), []
    if shapes:
        entry = replace(entry, annotations=(geojson := folder / f"{stem}.geojson",))
        if outputs.in_full:
            files["shapes"] = geojson.with_suffix(".parquet")
        writers.append(partial(write_with_copy if outputs.in_full else write_geojson, geojson, shapes))
        if chain.candidates is not None:
            writers.append(partial(chain.candidates.write_candidates, geojson))
    if outputs.in_full:
        files["overlay"] = folder / f"{stem}.overlay.jpg"
        label = entry.label if any(isinstance(stage.task, ImageTask) for stage in stages) else None
        writers.append(partial(write_overlay, files["overlay"], case, shapes, stages, label))
    if case.slide.whole_slide:
        release_freed_memory()
    list((thread_map if case.slide.whole_slide else map)(call, writers))
    measured = measure(chain, shapes) if shapes and outputs.in_full else {}
    return Prediction(replace(entry, extra={**entry.extra, **files}), measured)
