"""Points or boxes, a row each, in level-0 pixels."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.source import Source
from lobule.annotations.table import ORIGINS, shape_table
from lobule.errors import listed
from lobule.tables import Table, read_table

FORMAT = "a table of points or boxes"
SUFFIXES = (".csv", ".tsv", ".xlsx")
CORNERS = ("x_min", "y_min", "x_max", "y_max")
ALIASES = {
    "x": ("x_px", "centroid_x", "centre_x", "center_x"),
    "y": ("y_px", "centroid_y", "centre_y", "center_y"),
    "x_min": ("xmin", "min_x", "x1", "left"),
    "y_min": ("ymin", "min_y", "y1", "top"),
    "x_max": ("xmax", "max_x", "x2", "right"),
    "y_max": ("ymax", "max_y", "y2", "bottom"),
    "width": ("w",),
    "height": ("h",),
    "label": ("class", "classification", "class_name", "category", "cell_type", "type"),
    "id": ("object_id",),
    "score": ("confidence", "probability"),
}


def read(source: Source) -> pd.DataFrame:
    table = read_table(source.path, aliases=ALIASES)
    frame = table.frame
    for column in frame.columns.intersection(["image", "slide_id", "slide", "filename"]):
        if frame[column].nunique() > 1:
            raise source.error(f"column '{column}' names several images. Give each image a file of its own.")
    for column in frame.columns.intersection(["label", "id"]):
        # Refuses a spreadsheet's Total row, which would be one more point.
        table.identifiers(column, rows=frame.index[frame[column] != ""])
    geometries = _geometries(table, source)
    origin = frame["origin"].str.lower() if "origin" in frame else None
    if origin is None or not origin.isin(ORIGINS).all():
        origin = "predicted" if "score" in frame else "drawn"
    scores = {"score": table.numbers("score")} if "score" in frame else {}
    return shape_table(geometries, frame.get("label", ""), origin=origin, ids=frame.get("id"), **scores)


def _geometries(table: Table, source: Source) -> np.ndarray:
    present = set(table.frame.columns)

    def numbers(*columns: str) -> np.ndarray:
        values = np.array([table.numbers(column) for column in columns])
        refuse(~np.isfinite(values).all(axis=0), f"needs a number in each of {listed(columns)}")
        return values

    def refuse(rows: np.ndarray | np.bool, problem: str) -> None:
        if rows.any():
            raise source.error(f"row {listed(table.frame.index[rows], 5)} {problem}. Correct or remove it.")

    corner = next((pair for pair in (CORNERS[:2], ("x", "y")) if present.issuperset(pair)), None)
    if present.issuperset(CORNERS):
        low, high = numbers(*CORNERS[:2]), numbers(*CORNERS[2:])
    elif corner and present.issuperset(("width", "height")):
        size, centred = numbers("width", "height"), "cent" in table.headers[corner[0]].lower()
        low = numbers(*corner) - size / 2 * centred
        high = low + size
    elif present.issuperset(("x", "y")):
        return shapely.points(*numbers("x", "y"))
    else:
        raise source.error(
            f"points need the columns x and y, and boxes need {listed(CORNERS)}, or x, y, width and height. "
            f"Found: {listed(table.frame.columns)}. Put those names in the first row."
        )
    refuse((high < low).any(axis=0), "has a box of negative size")
    return shapely.box(*low, *high)
