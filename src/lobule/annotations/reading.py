"""Reading a slide's files, of any formats, into one valid shape table."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.geometry import repaired
from lobule.annotations.labels import UNLABELLED
from lobule.annotations.masks.kinds import MASK_KINDS
from lobule.annotations.provenance import count_unreviewed
from lobule.annotations.readers import reader_for
from lobule.annotations.readers.parquet import faithful_copy
from lobule.annotations.source import Source
from lobule.annotations.table import GEOMETRY_COLUMNS, Annotations, geometry_array, shape_table
from lobule.errors import UserError, listed
from lobule.slides import Slide

FARTHEST = 1e9  # pixels; no slide comes near, and geometry loses its precision far beyond


def read_annotations(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    slide: Slide | None = None,
    *,
    masks: str = "auto",
) -> Annotations:
    """Read one slide's files into level-0 pixels. `slide` places masks, NDPA and QuPath's cropped frame."""
    masks = "colour" if masks == "color" else masks
    if masks not in MASK_KINDS:
        raise UserError(f"masks={masks} is not a choice. Use one of {listed(MASK_KINDS)}.")
    files = tuple(dict.fromkeys(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)))
    annotations = Annotations(shape_table([], [], origin="drawn"), files)
    tables: list[pd.DataFrame] = []
    for number, path in enumerate(files):
        # Without the slide, GeoJSON stays in QuPath's frame, and its copy would not.
        copy = faithful_copy(path) if slide and path.is_file() else None
        source = Source(copy or path, slide, masks)
        table = _read(source).assign(file=np.int32(number))
        if not source.corrected and (unreviewed := count_unreviewed(table)):
            annotations.unreviewed[number] = unreviewed
        for position, earlier in enumerate(tables):
            both_masks = source.cover and position in annotations.masks
            if both_masks and (same := set(table["label"]) & set(earlier["label"])):
                raise source.error(
                    f"this mask and {files[position].name} both give the label '{min(same)}', "
                    "so their classes would merge. "
                    "Combine them into one mask with a value or colour per class."
                )
            table["id"] = table["id"].mask(table["id"].isin(earlier["id"]), f"{path.stem}:" + table["id"])
        tables.append(table)
        annotations.notes += source.notes
        if source.cover:
            annotations.masks[number] = source.cover
    if tables:
        annotations.shapes = pd.concat(tables, ignore_index=True)
        annotations.shapes["id"] = _unique(annotations.shapes["id"])
        if "nucleus" in annotations.shapes:
            nuclei = annotations.shapes["nucleus"]
            annotations.shapes["nucleus"] = np.where(nuclei.notna(), nuclei, np.array(None))
    return annotations


def _read(source: Source) -> pd.DataFrame:
    if not source.path.is_file():
        raise source.error("no such annotation file. Check the path.")
    try:
        shapes = reader_for(source).read(source).reset_index(drop=True)
    except OSError as problem:
        raise source.error(f"can't be read ({problem.strerror or problem}). Check the file.") from None
    source.limit_shapes(len(shapes))
    labels = shapes["label"].fillna("").str.strip()
    shapes["label"] = labels.mask(labels == "", UNLABELLED)
    ids = shapes["id"].fillna("").str.strip()
    if (ids == "").any():
        ids = ids.mask(ids == "", (shapes.index + 1).astype("str"))
    if ids.duplicated().any():
        source.note("added a suffix to repeated ids", *ids[ids.duplicated()].unique())
        ids = _unique(ids)
    shapes["id"] = ids
    return _single_points(_valid(shapes, source))


def _unique(ids: pd.Series) -> pd.Series:
    while (repeated := ids.duplicated()).any():
        ids = ids.mask(repeated, ids + "~" + (ids.groupby(ids).cumcount() + 1).astype("str"))
    return ids


def _valid(shapes: pd.DataFrame, source: Source) -> pd.DataFrame:
    for column in shapes.columns.intersection(GEOMETRY_COLUMNS):
        geometries = geometry_array(shapes[column].where(shapes[column].notna(), None))
        if (far := (np.abs(shapely.bounds(geometries)) > FARTHEST).any(axis=1)).any():
            where = listed(shapes["id"][far], 5)
            raise source.error(f"shape {where} lies over {FARTHEST:,.0f} pixels away. Correct or remove it.")
        invalid = ~(shapely.is_valid(geometries) | shapely.is_missing(geometries))
        geometries[invalid] = repaired(geometries[invalid])
        if (mended := invalid & ~shapely.is_empty(geometries)).any():
            source.note("repaired self-crossing outlines", *shapes["id"][mended])
        geometries[shapely.is_empty(geometries)] = None
        shapes[column] = geometries
    if (empty := shapes["geometry"].isna()).any():
        source.note("left out shapes that enclose nothing", *shapes["id"][empty])
    return shapes[~empty]


def _single_points(shapes: pd.DataFrame) -> pd.DataFrame:
    """Counting tools keep all of a class's points in one object, but each point is a cell."""
    sets = shapely.get_type_id(shapes["geometry"].to_numpy()) == shapely.GeometryType.MULTIPOINT
    if not sets.any():
        return shapes
    points, owners = shapely.get_parts(geometry_array(shapes["geometry"][sets]), return_index=True)
    singles = shapes[sets].iloc[owners].assign(geometry=points)
    singles["id"] += "." + (singles.groupby(level=0).cumcount() + 1).astype("str")
    return pd.concat([shapes[~sets], singles]).sort_index(kind="stable")
