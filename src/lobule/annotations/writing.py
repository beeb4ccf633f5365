"""Writing shapes, a batch at a time: GeoJSON for QuPath, and Parquet for speed."""

import colorsys
import math
import os
import zlib
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeAlias

import orjson
import pandas as pd
import shapely

from lobule.annotations.geometry import moved
from lobule.annotations.labels import UNLABELLED
from lobule.annotations.spool import BATCH_ROWS, ShapeSpool, arrow_table
from lobule.annotations.table import GEOMETRY_COLUMNS, OWN_COLUMNS, Annotations, geometry_array
from lobule.digests import digest_files
from lobule.files import written_aside
from lobule.slides import Slide

PARQUET_VERSION_KEY, PARQUET_VERSION = b"lobule_shapes", b"1"
COPY_KEY = b"lobule_copy_of"
MOST_EDITABLE = 5000  # QuPath can edit only annotations, but slows down with many of them


Shapes: TypeAlias = Annotations | pd.DataFrame | ShapeSpool


def write_geojson(path: str | os.PathLike[str], shapes: Shapes, slide: Slide | None = None) -> None:
    """Numeric columns become measurements. `slide` moves shapes to QuPath's origin, the scanned bounds."""
    offset = (-slide.bounds.x, -slide.bounds.y) if slide else (0, 0)
    if isinstance(shapes, ShapeSpool):
        counts, batches = dict(shapes.counts), shapes.frames()
    else:
        table = _table(shapes)
        counts = table["label"].value_counts().to_dict()
        batches = (table.iloc[start : start + BATCH_ROWS] for start in range(0, len(table), BATCH_ROWS))
    editable = _editable_labels(counts)
    with written_aside(Path(path)) as aside, aside.open("wb") as stream:
        stream.write(b'{"type":"FeatureCollection","features":[')
        separator = b"\n"
        for batch in batches:
            for feature in _features(batch, offset, editable):
                stream.write(separator + orjson.dumps(feature))
                separator = b",\n"
        stream.write(b"\n]}\n")


def write_shapes(path: str | os.PathLike[str], shapes: Shapes, copy_of: Path | None = None) -> None:
    """Every column, with geometry as WKB in level-0 pixels. It is read in place of `copy_of` until that is edited."""
    import pyarrow.parquet

    if isinstance(shapes, ShapeSpool):
        schema, tables = shapes.schema, shapes.tables()
    else:
        whole = arrow_table(_table(shapes))
        schema, tables = whole.schema, iter([whole])
    original = {COPY_KEY: digest_files([copy_of])} if copy_of else {}
    schema = schema.with_metadata({PARQUET_VERSION_KEY: PARQUET_VERSION} | original)
    with (
        written_aside(Path(path)) as aside,
        pyarrow.parquet.ParquetWriter(aside, schema, compression="zstd") as writer,
    ):
        for table in tables:
            writer.write_table(table, BATCH_ROWS)


def _table(shapes: Annotations | pd.DataFrame) -> pd.DataFrame:
    return shapes.shapes if isinstance(shapes, Annotations) else shapes


def _editable_labels(counts: dict[str, int]) -> set[str]:
    """The rarest labels first, so that ducts can be corrected among a million cells."""
    rarest = sorted(counts, key=lambda label: counts[label])
    totals = accumulate(counts[label] for label in rarest)
    return {label for label, total in zip(rarest, totals, strict=True) if total <= MOST_EDITABLE}


def _features(batch: pd.DataFrame, offset: tuple[int, int], editable: set[str]) -> Iterator[dict[str, Any]]:
    absent = [None] * len(batch)
    outlines, nuclei = (
        shapely.to_geojson(moved(geometry_array(batch[name]), offset)) if name in batch else absent
        for name in GEOMETRY_COLUMNS
    )
    numbers = batch.drop(columns=list(OWN_COLUMNS), errors="ignore").select_dtypes("number").astype(float)
    measured, values = list(numbers.columns), numbers.to_numpy().tolist()
    texts = (batch[name].tolist() if name in batch else absent for name in ("id", "label", "origin", "name"))
    for outline, nucleus, row, shape_id, label, origin, name in zip(
        outlines, nuclei, values, *texts, strict=True
    ):
        feature = {"type": "Feature", "id": shape_id, "geometry": orjson.Fragment(outline)}
        properties: dict[str, Any] = {
            "objectType": "annotation" if origin != "predicted" or label in editable else "detection"
        }
        if nucleus:
            feature["nucleusGeometry"] = orjson.Fragment(nucleus)
            properties["objectType"] = "cell"
        if isinstance(name, str):
            properties["name"] = name
        if label != UNLABELLED or "name" in properties:
            properties["classification"] = _classification(label)
        if measurements := {key: x for key, x in zip(measured, row, strict=True) if math.isfinite(x)}:
            properties["measurements"] = measurements
        # QuPath replaces an id that isn't a UUID, but keeps metadata.
        properties["metadata"] = {"lobule_id": shape_id, "lobule_origin": origin}
        yield feature | {"properties": properties}


@cache
def _classification(label: str) -> dict[str, Any]:
    hue = zlib.crc32(label.encode()) % 360 / 360
    return {"name": label, "color": [round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, 0.85)]}
