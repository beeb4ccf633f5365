"""A slide's prediction on disk: its shapes, its overlay, and its row of a manifest."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely
from PIL import Image, ImageDraw, ImageFont

from lobule.annotations import write_geojson, write_shapes
from lobule.annotations.writing import ShapeSpool
from lobule.cohort import cases as probabilities
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.files import atomic_write
from lobule.frame import Box, Window
from lobule.inference.chain import LABELS, SUFFIXES, UNCERTAINTY, Chain
from lobule.inference.predictor import Predictor
from lobule.inference.windows import InferenceRegion
from lobule.palette import colour_of
from lobule.tables import column_name
from lobule.tasks.base import ImageTask, RegionTask, ShapeTask

# Of the overlay, in pixels.
SIDE, GAP, LEGEND_HEIGHT, LETTER_SIZE = 1024, 8, 22, 14
# OpenCV draws between pixels when coordinates are shifted by some bits.
FRACTION_BITS = 3

OWN_COLUMNS = re.compile(
    rf"({'|'.join(SUFFIXES)})(_\d+_.*)?|shapes|overlay|model|uncertainty|percentile|threshold_.+"
)


@dataclass(frozen=True)
class Outputs:
    """What is written besides the GeoJSON. `in_full` stands for the Parquet table, the label maps and the overlay."""

    in_full: bool = True
    probabilities: bool = False
    uncertainty: bool = False


FOR_SCORING = Outputs(in_full=False, probabilities=True)


def predicted_row(entry: Entry) -> Entry:
    """The row without its annotations, and without what an earlier prediction left in it."""
    extra = {key: value for key, value in entry.extra.items() if not OWN_COLUMNS.fullmatch(key)}
    return replace(entry, annotations=(), extra=extra)


def write_prediction(
    stages: Sequence[Predictor],
    region: InferenceRegion,
    folder: Path,
    outputs: Outputs,
    regions: pd.DataFrame | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> Entry:
    """Predict one slide into `folder`, and return its row with the predicted label and files.

    Args:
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
            probabilities.COLUMN: outputs.probabilities,
            UNCERTAINTY: outputs.uncertainty,
        }
        name = f"{position + 1}_{column_name(file_stem(stage.name))}" if len(mapped) > 1 else ""
        kinds = [kind for kind in wanted if wanted[kind] and position in mapped]
        paths = {kind: folder / ".".join(filter(None, (stem, name, SUFFIXES[kind]))) for kind in kinds}
        files.update({"_".join(filter(None, (kind, name))): path for kind, path in paths.items()})
        return paths

    chain = Chain(stages, region, map_paths, outputs.uncertainty, progress)
    entry, shapes = predicted_row(case.entry), None
    if not all(isinstance(stage.task, ImageTask) for stage in stages):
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
    entry = chain.classify_image(entry)
    if outputs.in_full:
        files["overlay"] = folder / f"{stem}.overlay.jpg"
        classifies = any(isinstance(stage.task, ImageTask) for stage in stages)
        _write_overlay(files["overlay"], case, shapes, stages, entry.label if classifies else None)
    return replace(entry, extra={**entry.extra, **files})


def _write_overlay(
    path: Path, case: Case, shapes: ShapeSpool | None, stages: Sequence[Predictor], label: str | None
) -> None:
    """Draw the predicted shapes on the whole slide, and beside it on a detail if cells would be too small to see."""
    counts = shapes.counts if shapes else {}
    known = [name for stage in stages for name in stage.plan.class_map.names if name in counts]
    colours = {name: colour_of(n) for n, name in enumerate(dict.fromkeys([*known, *counts]))}
    panels = [case.slide.thumbnail(SIDE, case.extent)]
    finest = min(stage.plan.scale.downsample(case.slide) for stage in stages)
    if shapes and counts and panels[0][1].downsample > 1.5 * finest:
        panels.append(case.slide.thumbnail(SIDE, _detail(case, shapes, round(SIDE * finest))))
        corners = (np.reshape(panels[1][1].corners, (2, 2)) - case.extent[:2]) / panels[0][1].downsample
        cv2.rectangle(panels[0][0], *corners.astype(int).tolist(), (0, 0, 0), 2)  # type: ignore[call-overload]
    for batch in shapes.frames() if shapes else ():
        for picture, window in panels:
            _draw(picture, window, batch, colours, 3 if window.downsample < 3 * finest else 0)

    legend = [(f"{name}: {counts[name]:,}", colour) for name, colour in colours.items()]
    legend += [(label, (255, 255, 255))] if label else []
    width = sum(picture.shape[1] + GAP for picture, _ in panels) - GAP
    page = Image.new("RGB", (width, max(len(picture) for picture, _ in panels) + LEGEND_HEIGHT))
    for number, (picture, _) in enumerate(panels):
        page.paste(Image.fromarray(picture), (number * (panels[0][0].shape[1] + GAP), LEGEND_HEIGHT))
    pen, left = ImageDraw.Draw(page), 4.0
    for text, colour in legend:
        pen.text((left, 3), text, colour, _font())
        left += pen.textlength(" ".join(text.split()), _font()) + 2 * GAP
    with atomic_write(path) as aside:
        page.save(aside, quality=88, subsampling=0)


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(LETTER_SIZE)


def _detail(case: Case, shapes: ShapeSpool, side: int) -> Box:
    """Round the middle shape of the largest batch."""
    outlines = max(shapes.tables(), key=len)["geometry"]
    middle = shapely.from_wkb(outlines[len(outlines) // 2].as_py()).point_on_surface().coords[0]
    first = case.extent[:2]
    corner = np.clip(
        np.subtract(middle, side // 2), first, np.maximum(first, np.subtract(case.extent.corners[2:], side))
    )
    return Box(int(corner[0]), int(corner[1]), side, side).within(case.extent)


def _draw(
    picture: np.ndarray, window: Window, shapes: pd.DataFrame, colours: dict[str, tuple], radius: int
) -> None:
    left, top, right, bottom = shapely.bounds(shapes["geometry"].to_numpy()).T
    x0, y0, x1, y1 = window.corners
    # A shape smaller than a pixel or two is drawn as a dot, which for a million of them is far quicker.
    dot = np.maximum(right - left, bottom - top) < 2 * window.downsample
    visible = (right >= x0) & (left < x1) & (bottom >= y0) & (top < y1)
    for label in shapes["label"][visible].unique():
        own, colour = visible & (shapes["label"] == label).to_numpy(), colours[label]
        spots = (
            ((np.column_stack([left, top])[own & dot] - window[:2]) / window.downsample)
            .astype(int)
            .clip(min=0)
        )
        picture[spots[:, 1], spots[:, 0]] = colour
        for spot in spots.tolist() if radius else ():
            cv2.circle(picture, spot, radius, colour, cv2.FILLED, cv2.LINE_AA)
        rings = shapely.get_rings(shapely.get_parts(shapes["geometry"].to_numpy()[own & ~dot]))
        if len(rings):
            xy = ((shapely.get_coordinates(rings) - window[:2]) / window.downsample - 0.5) * 2**FRACTION_BITS
            lines = np.split(xy.astype(np.int32), shapely.get_num_coordinates(rings).cumsum()[:-1])
            cv2.polylines(
                picture, lines, False, colour, 1 if len(rings) > 200 else 2, cv2.LINE_AA, FRACTION_BITS
            )
