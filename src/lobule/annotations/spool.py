"""More shapes than memory should hold, kept as Arrow batches."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile

import pandas as pd
import pyarrow as pa
import shapely

from lobule.annotations.table import GEOMETRY_COLUMNS, geometry_array, shape_table

BATCH_ROWS = 20_000
BYTES_IN_MEMORY = 8 << 20


def arrow_table(shapes: pd.DataFrame) -> pa.Table:
    """With geometry as WKB."""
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
    """Batches may differ in their columns. Past a few megabytes they wait in a nameless file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._places: list[tuple[int, int]] = []
        self._schemas: list[pa.Schema] = []
        self.counts: Counter[str] = Counter()
        self.predicted_counts: Counter[str] = Counter()

    def add(self, shapes: pd.DataFrame) -> None:
        self.counts.update(shapes["label"].value_counts().to_dict())
        self.predicted_counts.update(
            shapes["label"][shapes["origin"] == "predicted"].value_counts().to_dict()
        )
        for start in range(0, len(shapes), BATCH_ROWS):
            table, sink = arrow_table(shapes.iloc[start : start + BATCH_ROWS]), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            self._places.append((self._file.seek(0, 2), self._file.write(sink.getvalue())))
            if table.schema not in self._schemas:
                self._schemas.append(table.schema)

    @property
    def schema(self) -> pa.Schema:
        return pa.unify_schemas(
            self._schemas or [arrow_table(shape_table([], [], origin="predicted")).schema]
        )

    def tables(self) -> Iterator[pa.Table]:
        """Each with every column."""
        columns = self.schema.empty_table()
        for start, length in self._places:
            self._file.seek(start)
            table = pa.ipc.open_stream(self._file.read(length)).read_all()
            yield pa.concat_tables([columns, table], promote_options="default")

    def frames(self) -> Iterator[pd.DataFrame]:
        return map(shape_frame, self.tables())


def shape_frame(table: pa.Table) -> pd.DataFrame:
    shapes = table.to_pandas()
    for column in shapes.columns.intersection(GEOMETRY_COLUMNS):
        shapes[column] = shapely.from_wkb(shapes[column].to_numpy(object, copy=True))
    return shapes
