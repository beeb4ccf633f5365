"""Writing any number of shapes, a batch at a time: GeoJSON for QuPath, and Parquet for speed."""

import colorsys
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, TypeAlias

import orjson
import pandas as pd
import pyarrow as pa
import shapely

from lobule.annotations.classes import UNLABELLED, qupath_class
from lobule.annotations.geometry import moved
from lobule.annotations.provenance import ACCEPTED, STAMP_KEY, stamps
from lobule.annotations.table import GEOMETRY_COLUMNS, OWN_COLUMNS, Annotations, geometry_array, shape_table
from lobule.files import atomic_write, digest_files
from lobule.slides import Slide

BATCH_ROWS = 20_000
BYTES_IN_MEMORY = 8 << 20

PARQUET_VERSION_KEY, PARQUET_VERSION = b"lobule_shapes", b"1"
COPY_KEY = b"lobule_copy_of"
ACCEPTED_KEY = b"lobule_accepted"
MOST_EDITABLE = 5000  # QuPath can edit only annotations, but slows down with many of them


def _arrow_table(shapes: pd.DataFrame) -> pa.Table:
    """A shape table as Arrow, with its geometries as WKB."""
    table = pa.Table.from_pandas(
        shapes.drop(columns=list(GEOMETRY_COLUMNS), errors="ignore"), preserve_index=False
    )
    for position, name in enumerate(shapes.columns):
        if name in GEOMETRY_COLUMNS:
            table = table.add_column(
                position, name, pa.array(shapely.to_wkb(geometry_array(shapes[name])), pa.binary())
            )
    return table.replace_schema_metadata()


class ShapeSpool:
    """Collects more shapes than memory should hold, for `write_geojson` and `write_shapes`.

    Past a few megabytes they wait in a temporary file in `folder`. Batches may differ in their columns.
    """

    def __init__(self, folder: Path) -> None:
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._places: list[tuple[int, int]] = []
        self._schemas: list[pa.Schema] = []
        self.counts: Counter[str] = Counter()
        self.predicted_counts: Counter[str] = Counter()

    def add(self, shapes: pd.DataFrame) -> None:
        """Add a shape table to the end."""
        self.counts.update(shapes["label"].value_counts().to_dict())
        self.predicted_counts.update(
            shapes["label"][shapes["origin"] == "predicted"].value_counts().to_dict()
        )
        for start in range(0, len(shapes), BATCH_ROWS):
            table, sink = _arrow_table(shapes.iloc[start : start + BATCH_ROWS]), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            self._places.append((self._file.seek(0, 2), self._file.write(sink.getvalue())))
            if table.schema not in self._schemas:
                self._schemas.append(table.schema)

    @property
    def schema(self) -> pa.Schema:
        return pa.unify_schemas(
            self._schemas or [_arrow_table(shape_table([], [], origin="predicted")).schema]
        )

    def tables(self) -> Iterator[pa.Table]:
        """Yield the shapes in batches of Arrow, each with all the columns of `schema`."""
        columns = self.schema.empty_table()
        for start, length in self._places:
            self._file.seek(start)
            table = pa.ipc.open_stream(self._file.read(length)).read_all()
            yield pa.concat_tables([columns, table], promote_options="default")

    def frames(self) -> Iterator[pd.DataFrame]:
        """Yield the same batches as shape tables."""
        return map(shape_frame, self.tables())


def shape_frame(table: pa.Table) -> pd.DataFrame:
    """Turn an Arrow table with geometries as WKB back into a shape table."""
    shapes = table.to_pandas()
    for column in shapes.columns.intersection(GEOMETRY_COLUMNS):
        shapes[column] = shapely.from_wkb(shapes[column].to_numpy(object, copy=True))
    return shapes


Shapes: TypeAlias = Annotations | pd.DataFrame | ShapeSpool


def write_geojson(path: str | os.PathLike[str], shapes: Shapes, slide: Slide | None = None) -> None:
    """Write shapes as GeoJSON that QuPath imports. Numeric columns become measurements.

    With `slide`, coordinates count from the corner of its scanned bounds, as QuPath's do.
    """
    offset = (-slide.bounds.x, -slide.bounds.y) if slide else (0, 0)
    if isinstance(shapes, ShapeSpool):
        counts, batches = dict(shapes.predicted_counts), shapes.frames()
    else:
        table = _table(shapes)
        counts = table["label"][table["origin"] == "predicted"].value_counts().to_dict()
        batches = (table.iloc[start : start + BATCH_ROWS] for start in range(0, len(table), BATCH_ROWS))
    editable, accepted = _editable_labels(counts), _accepted(shapes)
    with atomic_write(Path(path)) as aside, aside.open("wb") as stream:
        stream.write(b'{"type":"FeatureCollection","features":[')
        separator = b"\n"
        for batch in batches:
            for feature in _features(batch, offset, editable, None if accepted else counts):
                stream.write(separator + orjson.dumps(feature))
                separator = b",\n"
        stream.write(b"\n]}\n")


def write_shapes(path: str | os.PathLike[str], shapes: Shapes, copy_of: Path | None = None) -> None:
    """Write shapes as Parquet, with every column, and geometries as WKB in level-0 pixels.

    `copy_of` is a GeoJSON file of the same shapes. Until that is edited, this faster file is read in its place.
    """
    import pyarrow.parquet

    if isinstance(shapes, ShapeSpool):
        schema, tables = shapes.schema, shapes.tables()
    else:
        whole = _arrow_table(_table(shapes))
        schema, tables = whole.schema, iter([whole])
    original = {COPY_KEY: digest_files([copy_of])} if copy_of else {}
    accepted = {ACCEPTED_KEY: b"true"} if _accepted(shapes) else {}
    schema = schema.with_metadata({PARQUET_VERSION_KEY: PARQUET_VERSION} | original | accepted)
    with (
        atomic_write(Path(path)) as aside,
        pyarrow.parquet.ParquetWriter(aside, schema, compression="zstd") as writer,
    ):
        for table in tables:
            writer.write_table(table, BATCH_ROWS)


def _table(shapes: Annotations | pd.DataFrame) -> pd.DataFrame:
    return shapes.shapes if isinstance(shapes, Annotations) else shapes


def _accepted(shapes: Shapes) -> bool:
    """Whether these were read from files whose predictions a person had accepted. Writing must not undo that."""
    return (
        isinstance(shapes, Annotations)
        and bool(shapes.files)
        and not shapes.unreviewed_predictions
        and bool((shapes.shapes["origin"] == "predicted").any())
    )


def _editable_labels(counts: dict[str, int]) -> set[str]:
    """The labels to write as annotations: the rarest, so that ducts can be corrected among a million cells."""
    rarest = sorted(counts, key=lambda label: counts[label])
    totals = accumulate(counts[label] for label in rarest)
    return {label for label, total in zip(rarest, totals, strict=True) if total <= MOST_EDITABLE}


def _features(
    batch: pd.DataFrame, offset: tuple[int, int], editable: set[str], counts: dict[str, int] | None
) -> Iterator[dict[str, Any]]:
    """Yield GeoJSON features. `counts` has the whole file's predictions per label, or None if accepted."""
    absent = [None] * len(batch)
    geometries = moved(geometry_array(batch["geometry"]), offset)
    outlines = shapely.to_geojson(geometries)
    nuclei = (
        shapely.to_geojson(moved(geometry_array(batch["nucleus"]), offset)) if "nucleus" in batch else absent
    )
    stamped = stamps(geometries, batch["label"].tolist(), counts) if counts else [ACCEPTED] * len(batch)
    numbers = batch.drop(columns=list(OWN_COLUMNS), errors="ignore").select_dtypes("number").astype(float)
    measured, values = list(numbers.columns), numbers.to_numpy().tolist()
    texts = (batch[name].tolist() if name in batch else absent for name in ("id", "label", "origin", "name"))
    for outline, nucleus, row, stamp, shape_id, label, origin, name in zip(
        outlines, nuclei, values, stamped, *texts, strict=True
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
        if label != UNLABELLED or "name" in properties or properties["objectType"] != "annotation":
            properties["classification"] = _classification(label)
        if measurements := {key: x for key, x in zip(measured, row, strict=True) if math.isfinite(x)}:
            properties["measurements"] = measurements
        # QuPath replaces an id that isn't a UUID, but keeps metadata.
        properties["metadata"] = {"lobule_id": shape_id, "lobule_origin": origin}
        if origin == "predicted":
            properties["metadata"][STAMP_KEY] = stamp
        yield feature | {"properties": properties}


@cache
def _classification(label: str) -> dict[str, Any]:
    hue = zlib.crc32(label.encode()) % 360 / 360
    return {
        "name": qupath_class(label),
        "color": [round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, 0.85)],
    }
