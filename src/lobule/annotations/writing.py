"""Writing any number of shapes, a batch at a time: GeoJSON for QuPath, and Parquet for speed."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from lobule.annotations.features import feature_lines, shape_texts
from lobule.annotations.table import GEOMETRY_COLUMNS, Annotations, geometry_array, shape_table
from lobule.files import atomic_write, digest_files
from lobule.slides import Slide
from lobule.threads import thread_map, usable_cores

BATCH_ROWS = 5000
BYTES_IN_MEMORY = 8 << 20
FORMATTING_THREADS = 4

PARQUET_VERSION_KEY, PARQUET_VERSION = b"lobule_shapes", b"1"
COPY_KEY = b"lobule_copy_of"
ACCEPTED_KEY = b"lobule_accepted"
MOST_EDITABLE = 5000  # QuPath can edit only annotations, but slows down with many of them

# Columns that `encoded` adds, which are no part of the shapes.
HELPER = "lobule:"
AREA, BOUNDS = f"{HELPER}area", [f"{HELPER}{edge}" for edge in ("left", "top", "right", "bottom")]
TEXTS = [f"{HELPER}geometry", f"{HELPER}stamp"]


def _arrow_table(shapes: pd.DataFrame) -> pa.Table:
    """A shape table as Arrow, with its geometries as WKB."""
    return pa.table(
        {
            str(name): pa.array(shapely.to_wkb(geometry_array(values)), pa.binary())
            if name in GEOMETRY_COLUMNS
            else pa.array(values)
            for name, values in shapes.items()
        }
    )


def encoded(shapes: pd.DataFrame, slide: Slide | None = None) -> pa.Table:
    """A shape table as Arrow, with all that writing it needs worked out from its geometries.

    That is most of the cost of writing, and any process can do it. `slide` is as for `write_geojson`.
    """
    table, geometries = _arrow_table(shapes), shapes["geometry"].to_numpy()
    texts = shape_texts(shapes, (-slide.bounds.x, -slide.bounds.y) if slide else (0, 0))
    helpers = [*table.columns, *texts, shapely.area(geometries), *shapely.bounds(geometries).T]
    return pa.table(helpers, [*table.column_names, *TEXTS, AREA, *BOUNDS])


def shape_frame(table: pa.Table) -> pd.DataFrame:
    """Turn an Arrow table with geometries as WKB back into a shape table."""
    shapes = table.select(_own(table.schema).names).to_pandas()
    for column in shapes.columns.intersection(GEOMETRY_COLUMNS):
        shapes[column] = shapely.from_wkb(shapes[column].to_numpy(object, copy=True))
    return shapes


def _own(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field for field in schema if not field.name.startswith(HELPER)])


class ShapeSpool:
    """Collects more shapes than memory should hold, for `write_geojson` and `write_shapes`.

    Past a few megabytes they wait in a temporary file in `folder`. Batches may differ in their columns.

    Attributes:
        predicted_areas: For each label, the predicted shapes' total area in level-0 pixels.
    """

    def __init__(self, folder: Path, slide: Slide | None = None) -> None:
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._slide, self._reading = slide, threading.Lock()
        self._places: list[dict[str, tuple[int, int]]] = []  # of each batch's columns in the file
        self._latest: list[pa.Table] = []
        self._schemas: list[pa.Schema] = []
        self.counts: Counter[str] = Counter()
        self.predicted_counts: Counter[str] = Counter()
        self.predicted_areas: dict[str, float] = {}

    def add(self, shapes: pd.DataFrame | pa.Table) -> None:
        """Add a shape table to the end, or one that was `encoded` for the same slide."""
        table = shapes if isinstance(shapes, pa.Table) else encoded(shapes, self._slide)
        labels = table["label"].combine_chunks().dictionary_encode()
        is_predicted = pc.equal(table["origin"], "predicted").to_numpy()
        weights = None, is_predicted, is_predicted * table[AREA].to_numpy()
        sums = (np.bincount(labels.indices.to_numpy(), each).tolist() for each in weights)
        for label, count, predicted, area in zip(labels.dictionary.to_pylist(), *sums, strict=True):
            self.counts[label] += count
            self.predicted_counts += {label: int(predicted)}
            self.predicted_areas[label] = self.predicted_areas.get(label, 0) + area
        if table.schema not in self._schemas:
            self._schemas.append(table.schema)
        self._latest.append(table)
        if sum(map(len, self._latest)) >= BATCH_ROWS:
            batch = pa.concat_tables(self._latest, promote_options="default")
            self._places.append({name: self._store(batch.select([name])) for name in batch.column_names})
            self._latest = []

    @property
    def schema(self) -> pa.Schema:
        return pa.unify_schemas(self._schemas or [encoded(shape_table([], [], origin="predicted")).schema])

    def tables(self, columns: Sequence[str], first: int = 0) -> Iterator[pa.Table]:
        """Yield some of the columns of `schema`, in batches from the `first` on."""
        empty = self.schema.empty_table().select(columns)
        for places in self._places[first:]:
            batch = pa.table({name: self._stored(*places[name]) for name in columns if name in places})
            yield pa.concat_tables([empty, batch], promote_options="default")
        if self._latest:
            yield pa.concat_tables([empty, *self._latest], promote_options="default").select(columns)

    def middle_geometry(self) -> bytes:
        """The WKB of a shape about halfway through."""
        geometries = next(self.tables(["geometry"], len(self._places) // 2))["geometry"]
        return geometries[len(geometries) // 2].as_py()

    def _store(self, column: pa.Table) -> tuple[int, int]:
        start = self._file.seek(0, 2)
        with pa.ipc.new_stream(pa.PythonFile(self._file, "w"), column.schema) as writer:
            writer.write_table(column)
        return start, self._file.tell() - start

    def _stored(self, start: int, length: int) -> pa.ChunkedArray:
        stored = pa.allocate_buffer(length)
        with self._reading:
            self._file.seek(start)
            self._file.readinto(stored)
        return pa.ipc.open_stream(stored).read_all().column(0)


Shapes: TypeAlias = Annotations | pd.DataFrame | ShapeSpool


def write_geojson(
    path: str | os.PathLike[str], shapes: Shapes, slide: Slide | None = None, all_editable: bool = False
) -> None:
    """Write shapes as GeoJSON that QuPath imports. Numeric columns become measurements.

    With `slide`, coordinates count from the corner of its scanned bounds, as QuPath's do. A spool has its own slide.
    Unless `all_editable`, predictions of the commonest labels are detections, which QuPath can't reshape.
    """
    if isinstance(shapes, ShapeSpool):
        counts = dict(shapes.predicted_counts)
        tables = shapes.tables([name for name in shapes.schema.names if name != "geometry"])
    else:
        whole = _table(shapes)
        counts = whole["label"][whole["origin"] == "predicted"].value_counts().to_dict()
        tables = (encoded(whole.iloc[n : n + BATCH_ROWS], slide) for n in range(0, len(whole), BATCH_ROWS))
    editable = set(counts) if all_editable else _editable_labels(counts)
    lines = partial(_lines, editable, None if _accepted(shapes) else counts)
    threads = min(usable_cores(), FORMATTING_THREADS)
    with atomic_write(Path(path)) as aside, aside.open("wb") as stream:
        stream.write(b'{"type":"FeatureCollection","features":[')
        for number, text in enumerate(chain.from_iterable(thread_map(lines, tables, threads))):
            stream.write(text if number else text[1:])  # the first has no comma before it
        stream.write(b"\n]}\n")


def _lines(editable: set[str], counts: dict[str, int] | None, table: pa.Table) -> list[pa.Buffer]:
    geometries, stamps = (table[name] for name in TEXTS)
    return feature_lines(table.select(_own(table.schema).names), geometries, stamps, editable, counts)


def write_shapes(path: str | os.PathLike[str], shapes: Shapes) -> None:
    """Write shapes as Parquet, with every column, and geometries as WKB in level-0 pixels."""
    _write_parquet(Path(path), shapes, dict)


def write_with_copy(geojson: Path, shapes: ShapeSpool) -> None:
    """Write GeoJSON, and beside it a Parquet copy, which is faster and is read in its place until it is edited."""

    def write_original() -> dict[bytes, str]:
        write_geojson(geojson, shapes)
        return {COPY_KEY: digest_files([geojson])}

    with ThreadPoolExecutor(1) as thread:
        _write_parquet(geojson.with_suffix(".parquet"), shapes, thread.submit(write_original).result)


def _write_parquet(path: Path, shapes: Shapes, last_metadata: Callable[[], dict[bytes, str]]) -> None:
    import pyarrow.parquet

    if isinstance(shapes, ShapeSpool):
        schema = _own(shapes.schema)
        tables = shapes.tables(schema.names)
    else:
        whole = _arrow_table(_table(shapes))
        schema, tables = whole.schema, iter([whole])
    accepted = {ACCEPTED_KEY: b"true"} if _accepted(shapes) else {}
    schema = schema.with_metadata({PARQUET_VERSION_KEY: PARQUET_VERSION} | accepted)
    options = {
        "compression": "zstd",
        "use_dictionary": ["label", "origin", "file"],
        "write_statistics": False,
    }
    with atomic_write(path) as aside, pyarrow.parquet.ParquetWriter(aside, schema, **options) as writer:
        for table in tables:
            writer.write_table(table, 2 * BATCH_ROWS)
        writer.add_key_value_metadata(last_metadata())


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
