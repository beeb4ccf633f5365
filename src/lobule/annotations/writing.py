"""Writing shapes, a batch at a time: GeoJSON for QuPath, and Parquet for speed."""

import colorsys
import math
import os
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import orjson
import pandas as pd
import shapely

from lobule.annotations.geometry import moved
from lobule.annotations.labels import UNLABELLED
from lobule.annotations.table import GEOMETRY_COLUMNS, OWN_COLUMNS, Annotations, geometry_array
from lobule.files import written_aside
from lobule.slides import Slide

PARQUET_VERSION_KEY, PARQUET_VERSION = b"lobule_shapes", b"1"
BATCH_ROWS = 20_000
MOST_EDITABLE = 5000  # QuPath can edit only annotations, but slows down with many of them


def write_geojson(
    path: str | os.PathLike[str], shapes: Annotations | pd.DataFrame, slide: Slide | None = None
) -> None:
    """Numeric columns become measurements. `slide` moves shapes to QuPath's origin, the scanned bounds."""
    table = _table(shapes)
    offset = (-slide.bounds.x, -slide.bounds.y) if slide else (0, 0)
    predicted_as = "annotation" if (table["origin"] == "predicted").sum() <= MOST_EDITABLE else "detection"
    with written_aside(Path(path)) as aside, aside.open("wb") as stream:
        stream.write(b'{"type":"FeatureCollection","features":[')
        separator = b"\n"
        for batch in _batches(table):
            for feature in _features(batch, offset, predicted_as):
                stream.write(separator + orjson.dumps(feature))
                separator = b",\n"
        stream.write(b"\n]}\n")


def write_shapes(path: str | os.PathLike[str], shapes: Annotations | pd.DataFrame) -> None:
    """Every column, with geometry as WKB in level-0 pixels."""
    import pyarrow
    import pyarrow.parquet

    table = _table(shapes)
    outlines = table.columns.intersection(GEOMETRY_COLUMNS)
    schema = pyarrow.Schema.from_pandas(table.drop(columns=outlines), preserve_index=False)
    for column in outlines:
        schema = schema.insert(table.columns.get_loc(column), pyarrow.field(column, pyarrow.binary()))
    schema = schema.with_metadata({PARQUET_VERSION_KEY: PARQUET_VERSION})
    with (
        written_aside(Path(path)) as aside,
        pyarrow.parquet.ParquetWriter(aside, schema, compression="zstd") as writer,
    ):
        for batch in _batches(table):
            encoded = batch.assign(**{name: shapely.to_wkb(geometry_array(batch[name])) for name in outlines})
            writer.write_table(pyarrow.Table.from_pandas(encoded, schema, preserve_index=False))


def _table(shapes: Annotations | pd.DataFrame) -> pd.DataFrame:
    return shapes.shapes if isinstance(shapes, Annotations) else shapes


def _batches(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (table.iloc[start : start + BATCH_ROWS] for start in range(0, len(table), BATCH_ROWS))


def _features(batch: pd.DataFrame, offset: tuple[int, int], predicted_as: str) -> Iterator[dict[str, Any]]:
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
        properties: dict[str, Any] = {"objectType": predicted_as if origin == "predicted" else "annotation"}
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
