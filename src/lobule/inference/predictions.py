"""A slide's prediction on disk, as one more row of a manifest."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from lobule.annotations import write_geojson, write_shapes
from lobule.annotations.spool import ShapeSpool
from lobule.cohort import probabilities
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.inference.chain import Chain
from lobule.inference.focus import Focus
from lobule.inference.maps import LABELS, SUFFIXES, UNCERTAINTY
from lobule.inference.overlay import write_overlay
from lobule.inference.predictor import Predictor
from lobule.tables import column_name
from lobule.tasks.base import ImageTask, RegionTask, ShapeTask

OWN_COLUMNS = re.compile(rf"({'|'.join(SUFFIXES)})(_\d+_.*)?|shapes|overlay|model|uncertainty|percentile")


@dataclass(frozen=True)
class Outputs:
    """What is written besides the GeoJSON. `in_full` is the Parquet table, the label maps and the overlay."""

    in_full: bool = True
    probabilities: bool = False
    uncertainty: bool = False


FOR_SCORING = Outputs(in_full=False, probabilities=True)


def predicted_row(entry: Entry) -> Entry:
    """The row without its annotations, and without what an earlier prediction left in it."""
    extra = {key: value for key, value in entry.extra.items() if not OWN_COLUMNS.fullmatch(key)}
    return replace(entry, annotations=(), extra=extra)


def write_prediction(
    links: Sequence[Predictor],
    focus: Focus,
    folder: Path,
    outputs: Outputs,
    regions: pd.DataFrame | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> Entry:
    """The case's row with the predicted label and annotations. Files go in `folder`, `regions` among the shapes."""
    case, files = focus.case, {}
    stem = file_stem(case.entry.slide_id)
    mapped = [n for n, link in enumerate(links) if isinstance(link.task, ShapeTask) and link.task.averages]

    def map_paths(position: int) -> dict[str, Path]:
        link = links[position]
        wanted = {
            LABELS: outputs.in_full and isinstance(link.task, RegionTask),
            probabilities.COLUMN: outputs.probabilities,
            UNCERTAINTY: outputs.uncertainty,
        }
        name = f"{position + 1}_{column_name(file_stem(link.name))}" * (len(mapped) > 1)
        kinds = [kind for kind in wanted if wanted[kind] and position in mapped]
        paths = {kind: folder / ".".join(filter(None, (stem, name, SUFFIXES[kind]))) for kind in kinds}
        files.update({"_".join(filter(None, (kind, name))): path for kind, path in paths.items()})
        return paths

    chain = Chain(links, focus, map_paths, outputs.uncertainty, progress)
    entry, shapes = predicted_row(case.entry), None
    if not all(isinstance(link.task, ImageTask) for link in links):
        folder.mkdir(parents=True, exist_ok=True)
        shapes = ShapeSpool(folder)
        if regions is not None:
            shapes.add(regions)
        for batch in chain.shapes():
            shapes.add(batch)
        entry = replace(entry, annotations=(folder / f"{stem}.geojson",))
        write_geojson(entry.annotations[0], shapes, case.slide)
        if chain.candidates is not None:
            chain.candidates.write_candidates(entry.annotations[0])
        if outputs.in_full:
            files["shapes"] = folder / f"{stem}.parquet"
            write_shapes(files["shapes"], shapes, copy_of=entry.annotations[0])
    entry = chain.labelled(entry)
    if outputs.in_full:
        files["overlay"] = folder / f"{stem}.overlay.jpg"
        classifies = any(isinstance(link.task, ImageTask) for link in links)
        write_overlay(files["overlay"], case, shapes, links, entry.label if classifies else None)
    return replace(entry, extra={**entry.extra, **files})
