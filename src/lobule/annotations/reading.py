"""Reading a slide's files, of any formats, into one valid shape table."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.classes import UNLABELLED
from lobule.annotations.geometry import repaired
from lobule.annotations.mask_names import class_names, has_one_class, refuse_black_on_white
from lobule.annotations.mask_values import MASK_KINDS
from lobule.annotations.placement import placed
from lobule.annotations.provenance import count_unreviewed
from lobule.annotations.readers import reader_for
from lobule.annotations.readers.parquet import faithful_copy
from lobule.annotations.source import Source
from lobule.annotations.table import (
    GENERATED,
    GEOMETRY_COLUMNS,
    NUMBERED,
    Annotations,
    apart_from,
    content_ids,
    distinct_ids,
    geometry_array,
    numbered_repeats,
    shape_table,
)
from lobule.errors import UserError, listed
from lobule.slides import Slide

FARTHEST = 1e9  # pixels; no slide comes near, and geometry loses its precision far beyond


def read_annotations(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    slide: Slide | None = None,
    *,
    masks: str = "auto",
) -> Annotations:
    """Read one slide's annotation files, of any formats, into one table of shapes in level-0 pixels.

    Args:
        paths: A file, or several that belong to the same slide.
        slide: The image that they were drawn on. It places masks, NDPA files and QuPath's cropped frame.
        masks: What the values of masks mean, as one of `MASK_KINDS`. By default each mask's values decide.
    """
    masks = "colour" if masks == "color" else masks
    if masks not in MASK_KINDS:
        raise UserError(f"masks={masks} is not a choice. Use one of {listed(MASK_KINDS)}.")
    files = tuple(dict.fromkeys(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)))
    # Without the slide, GeoJSON stays in QuPath's frame, and its copy would not.
    copies = [faithful_copy(path) if slide and path.is_file() else None for path in files]
    sources = [Source(copy or path, slide, masks) for copy, path in zip(copies, files, strict=True)]
    tables = [_read(source) for source in sources]
    _label_masks(tables, sources)

    annotations = Annotations(shape_table([], [], origin="drawn"), files)
    for number, (table, source) in enumerate(zip(tables, sources, strict=True)):
        table["file"] = np.int32(number)
        if not source.corrected and (unreviewed := count_unreviewed(table)):
            annotations.unreviewed[number] = unreviewed
        if number:
            earlier = pd.concat([other["id"] for other in tables[:number]])
            table["id"] = apart_from(earlier, table["id"], files[number].stem)
        annotations.notes += source.notes
        if source.cover:
            annotations.masks[number] = source.cover
    if tables:
        annotations.shapes = pd.concat(tables, ignore_index=True)
        annotations.shapes["id"] = numbered_repeats(annotations.shapes["id"])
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
    own_ids = shapes["id"].fillna("").str.strip()
    if shapes.attrs.pop(NUMBERED, False):
        own_ids[:] = ""
    if (repeated := own_ids.duplicated() & (own_ids != "")).any():
        source.note("added a suffix to repeated ids", *own_ids[repeated].unique())
    # A note is about the file as it is now, so there a shape without an id goes by its position.
    unnamed = own_ids == ""
    shapes["id"] = own_ids.mask(unnamed, (shapes.index + 1).astype("str")) if unnamed.any() else own_ids
    shapes = placed(_valid(shapes, source), source)
    return _single_points(shapes.assign(id=distinct_ids(own_ids[shapes.index], shapes["geometry"])))


def _label_masks(tables: list[pd.DataFrame], sources: list[Source]) -> None:
    """Name the masks that hold one class each after their files, and refuse masks whose meaning is open."""
    masks = [(table, source) for table, source in zip(tables, sources, strict=True) if source.cover]
    if not masks:
        return
    slide, kind = sources[0].slide, sources[0].masks
    if (len(masks) > 1 or kind == "per_class") and all(has_one_class(table) for table, _ in masks):
        names = class_names([source.path for _, source in masks], slide.path if slide else None)
        for (table, source), name in zip(masks, names, strict=True):
            table["label"] = name
            # The file's name gives the class, so its colour is free to differ from the other masks'.
            source.cover = source.cover and source.cover._replace(palette=())
        return
    first_with: dict[str, Path] = {}
    for table, source in masks:
        refuse_black_on_white(table, source)
        for label in sorted(table["label"].unique()):
            if (other := first_with.setdefault(label, source.path)) != source.path:
                raise source.error(
                    f"this mask and {other.name} both give the label '{label}', so their classes would merge. "
                    "Combine them into one mask with a value or colour per class, or save a binary mask per class."
                )


def _valid(shapes: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Repair self-crossing outlines, drop empty shapes, and refuse absurd coordinates."""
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
    """Split sets of points into a row each. Counting tools keep all of a class's cells in one object."""
    sets = shapely.get_type_id(shapes["geometry"].to_numpy()) == shapely.GeometryType.MULTIPOINT
    if not sets.any():
        return shapes
    points, owners = shapely.get_parts(geometry_array(shapes["geometry"][sets]), return_index=True)
    singles = shapes[sets].iloc[owners].assign(geometry=points)
    own, made = singles["id"], content_ids(singles["geometry"])
    singles["id"] = np.where(own.str.fullmatch(GENERATED), made, own.array + "." + made.array)
    return pd.concat([shapes[~sets], singles]).sort_index(kind="stable")
