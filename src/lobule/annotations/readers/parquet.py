"""The Parquet files that `write_shapes` writes."""

from pathlib import Path

import pandas as pd
import shapely

from lobule.annotations.source import Source
from lobule.annotations.writing import (
    ACCEPTED_KEY,
    COPY_KEY,
    PARQUET_VERSION,
    PARQUET_VERSION_KEY,
    shape_frame,
)
from lobule.files import digest_files

FORMAT = "Lobule's Parquet"
SUFFIXES = (".parquet",)


def read(source: Source) -> pd.DataFrame:
    """Read a shape table that Lobule wrote, with all its columns."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source.path) as file:
            version = (file.schema_arrow.metadata or {}).get(PARQUET_VERSION_KEY)
            if version is None:
                raise source.error(
                    "not a table of shapes that Lobule wrote. Give the shapes as GeoJSON or CSV."
                )
            if version != PARQUET_VERSION:
                raise source.error("it has a format version that this Lobule doesn't know. Upgrade Lobule.")
            source.limit_shapes(file.metadata.num_rows)
            source.frame = "stored"
            source.corrected = ACCEPTED_KEY in file.schema_arrow.metadata
            return shape_frame(file.read())
    except (pyarrow.ArrowException, shapely.errors.ShapelyError) as problem:
        raise source.error(f"broken Parquet ({problem}). Copy or write it again.") from None


def faithful_copy(path: Path) -> Path | None:
    """The Parquet copy of a predicted GeoJSON file, which is far faster to read. None once that is edited."""
    import pyarrow.parquet

    copy = path.with_suffix(".parquet")
    if path.suffix != ".geojson" or not copy.is_file():
        return None
    try:
        original = (pyarrow.parquet.read_metadata(copy).metadata or {}).get(COPY_KEY)
    except pyarrow.ArrowException:
        return None
    return copy if original and original.decode() == digest_files([path]) else None
