"""The Parquet files that `write_shapes` writes."""

import pandas as pd
import shapely

from lobule.annotations.source import Source
from lobule.annotations.table import GEOMETRY_COLUMNS
from lobule.annotations.writing import PARQUET_VERSION, PARQUET_VERSION_KEY

FORMAT = "Lobule's Parquet"
SUFFIXES = (".parquet",)


def read(source: Source) -> pd.DataFrame:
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
            shapes = file.read().to_pandas()
        for column in shapes.columns.intersection(GEOMETRY_COLUMNS):
            shapes[column] = shapely.from_wkb(shapes[column].to_numpy(object, copy=True))
    except (pyarrow.ArrowException, shapely.errors.ShapelyError) as problem:
        raise source.error(f"broken Parquet ({problem}). Copy or write it again.") from None
    return shapes
