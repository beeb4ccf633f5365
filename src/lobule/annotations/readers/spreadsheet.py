"""Points, boxes or outlines, a row each.

Tools name their columns in many ways, and often write several descriptions of one shape. The fullest is read:
an outline before a box, and a box before a point. Where the columns allow two readings, the table is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.geometry import moved, polygon, vertex_array
from lobule.annotations.source import Source, cached_until_changed, named_image
from lobule.annotations.table import ORIGINS, geometry_array, shape_table
from lobule.errors import listed
from lobule.slides import open_slide
from lobule.tables import Table, read_table

FORMAT = "a table of points, boxes or outlines"
SUFFIXES = (".csv", ".tsv", ".xlsx")

MICRONS = ("µm", "μm", "um", "microns")  # the micro sign, and the Greek letter
PAIRS = {  # each stands for two columns, one with x and one with y
    "{}": ("{}_px", "{}_pixels", "{}_coord", "{}_coordinate", "pos_{}", "position_{}"),
    "centre_{}": ("center_{}", "centroid_{}", "{}_centre", "{}_center", "{}_centroid", "c{}", "{}c"),
    "centroid_{}_px": (),
    "centroid_{}_um": tuple(f"centroid_{{}}_{unit}" for unit in MICRONS),
    "{}_um": tuple(f"{{}}_{unit}" for unit in MICRONS),
    "b{}": (),
    "{}_min": ("min_{}", "{}tl", "bbox_{}", "box_{}", "bbox_{}_min", "top_left_{}"),
    "{}_max": ("max_{}", "{}br", "bbox_{}_max", "bottom_right_{}"),
    "{}0": (),
    "{}1": (),
    "{}2": (),
    "{}3": (),
    "coords_{}": ("{}_coords", "all_points_{}"),
}
ALIASES = {
    **{
        name.format(axis): tuple(other.format(axis) for other in others)
        for name, others in PAIRS.items()
        for axis in "xy"
    },
    "width": ("w", "bbox_width", "bbox_w", "box_width"),
    "height": ("h", "bbox_height", "bbox_h", "box_height"),
    "wkt": ("geometry", "geom"),
    "id": ("object_id",),
    "score": ("confidence", "probability"),
    "class_name": (),
    "cell_type": (),
}
CORNERS = (
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
)
LOW_CORNERS = (("x_min", "y_min"), ("left", "top"), ("bx", "by"), ("x0", "y0"), ("x1", "y1"))
IMAGE_COLUMNS = ("image", "slide_id", "slide", "filename")
# The first tier that has a filled column gives the labels. Of NuCLS's three levels, `raw` is the finest.
LABEL_TIERS = (
    ("label", "class", "classification", "class_name", "category", "cell_type"),
    ("raw_classification",),
    ("main_classification",),
    ("super_classification",),
    ("type",),
    ("group",),
)
KINDS_OF_SHAPE = r"(?i)poly(line|gon)|rect(angle)?|point|box|ellipse|oval|circle|freehand|"
IMAGE_TITLE = r"(?i).*\.(tiff?|png|jpe?g|bmp)(:.*)?"  # what ImageJ puts under Label
NO_CLASS_IN_NAME = r"(?i)Path[A-Z]\w+Object|annotation( \(.*\))?|detection|image|default"
SMALLEST_CACHED_BYTES = 2**18
THOUSANDS = r"-?[1-9][0-9]{0,2}\.[0-9]{3}"


def read(source: Source) -> pd.DataFrame:
    """Read a shape per row. Rows count as predicted if the table has a score and states no origin."""
    is_large = source.path.stat().st_size >= SMALLEST_CACHED_BYTES
    table = _rows_of_image(_cached_table(source.path) if is_large else _table(source.path), source)
    frame = table.frame
    for column in frame.columns.intersection(["id", *LABEL_TIERS[0]]):
        # Refuses a spreadsheet's Total row, which would be one more point.
        table.identifiers(column, rows=frame.index[frame[column] != ""])
    geometries = _Coordinates(table, source).geometries()
    origin = frame["origin"].str.lower() if "origin" in frame else None
    if origin is None or not origin.isin(ORIGINS).all():
        origin = "predicted" if "score" in frame else "drawn"
    scores = {"score": table.numbers("score")} if "score" in frame else {}
    return shape_table(geometries, _labels(table, source), origin=origin, ids=frame.get("id"), **scores)


def _table(path: Path) -> Table:
    return read_table(path, aliases=ALIASES)


# Only large tables are cached: a small one could be rewritten at the same size within one tick of the clock.
_cached_table = cached_until_changed(_table)


def _rows_of_image(table: Table, source: Source) -> Table:
    """Keep this image's rows, since one table may cover many images, as QuPath's export of a project does."""
    for column in table.frame.columns.intersection(IMAGE_COLUMNS):
        names = table.frame[column].unique().tolist()
        if len(names) < 2:
            continue
        position = named_image(names, source.slide.path) if source.slide and all(names) else None
        if position is None:
            raise source.error(
                f"column '{table.headers[column]}' names several images ({listed(names, 3)}), and doesn't single "
                "out this one. Put its image's file name in every row, or give each image a file of its own."
            )
        table = replace(table, frame=table.frame[table.frame[column] == names[position]])
    return table


def _labels(table: Table, source: Source) -> pd.Series:
    """Each row's class, or else its name, as QuPath's points have when they were named and not classified."""
    frame = table.frame
    labels = pd.Series("", frame.index, "str")
    for tier in LABEL_TIERS:
        if filled := [name for name in tier if name in frame and _holds_classes(frame[name], name)]:
            labels = frame[filled[0]]
            for other in filled[1:]:
                if not _same_classes(labels, frame[other]):
                    raise source.error(
                        f"the columns '{table.headers[filled[0]]}' and '{table.headers[other]}' could each hold the "
                        "class, and they differ. Rename or remove the one that doesn't."
                    )
            break
    if "name" not in frame:
        return labels
    names = frame["name"].mask(frame["name"].str.fullmatch(NO_CLASS_IN_NAME), "")
    numbered = len(names) > 1 and names.is_unique and names.str.contains(r"\d$").all()  # cell 1, cell 2, ...
    return labels if numbered else labels.mask(labels == "", names)


def _holds_classes(cells: pd.Series, column: str) -> bool:
    something_else = KINDS_OF_SHAPE if column == "type" else f"{IMAGE_TITLE}|"
    return not cells.str.fullmatch(something_else).all()


def _same_classes(first: pd.Series, second: pd.Series) -> bool:
    """Whether two columns sort the rows alike, as a class's name and its number do."""
    return np.array_equal(pd.factorize(first)[0], pd.factorize(second)[0])


class _Coordinates:
    """The columns of a table that say where its shapes are."""

    def __init__(self, table: Table, source: Source) -> None:
        self.table, self.source, self.frame = table, source, table.frame

    def has(self, *columns: str) -> bool:
        return all(column in self.frame for column in columns)

    def geometries(self) -> np.ndarray:
        if self.has("coords_x", "coords_y"):
            return self._outlines()
        if self.has("wkt") and self.frame["wkt"].str.contains("(", regex=False).any():
            return self._well_known_text()
        if self.has("x3", "y3"):
            raise self.source.error(
                "x1, y1, x2, y2, x3, y3 are more than a box's two corners. List each outline's vertices in the "
                "columns coords_x and coords_y."
            )
        boxes = self._boxes()
        return self._points() if boxes is None else boxes

    def _outlines(self) -> np.ndarray:
        """NuCLS's layout: a cell with all the x of an outline, and one with all the y."""
        geometries = []
        for row, *cells in self.frame[["coords_x", "coords_y"]].itertuples():
            try:
                xs, ys = (
                    re.split(r"\s*;\s*" if ";" in cell else r"\s*,\s*|\s+", cell.strip("[]() "))
                    for cell in cells
                )
                vertices = vertex_array([(float(x), float(y)) for x, y in zip(xs, ys, strict=True)])
            except ValueError:
                raise self.source.error(
                    f"row {row} needs equally many numbers in {self._spelt('coords_x', 'coords_y')}, with commas "
                    "between them. Correct or remove it."
                ) from None
            is_point = (vertices == vertices[0]).all()
            geometries.append(shapely.Point(vertices[0]) if is_point else polygon(vertices))
        return geometry_array(geometries)

    def _well_known_text(self) -> np.ndarray:
        deep = self.frame["wkt"].str.contains("(?i)collection")  # the only WKT that can nest without limit
        geometries = shapely.from_wkt(self.frame["wkt"].mask(deep, "").to_numpy(object), on_invalid="ignore")
        self._refuse(
            shapely.is_missing(geometries), f"needs a point, line or polygon in {self._spelt('wkt')}"
        )
        return shapely.force_2d(geometries)

    def _boxes(self) -> np.ndarray | None:
        if described := [columns for columns in CORNERS if self.has(*columns)]:
            low, high = np.split(self._agreed(described), 2)
        elif not self.has("width", "height"):
            return None
        elif described_low := [columns for columns in LOW_CORNERS if self.has(*columns)]:
            low, size = np.split(self._agreed([(*pair, "width", "height") for pair in described_low]), 2)
            scale = self._imagej_scale(np.vstack([low, size])) if self.has("bx", "by") else 1.0
            low, high = low * scale, (low + size) * scale
        elif self.has("centre_x", "centre_y"):
            centre, size = np.split(self._numbers("centre_x", "centre_y", "width", "height"), 2)
            low = centre - size / 2
            if self.has("x", "y") and not np.allclose(self._numbers("x", "y"), centre):
                low = self._numbers("x", "y")
            high = low + size
        elif self.has("x", "y"):
            self._refuse_rivals()
            low, size = np.split(self._numbers("x", "y", "width", "height"), 2)
            high = low + size
        else:
            return None
        self._refuse((high < low).any(axis=0), "has a box of negative size")
        if high.size and high.max() <= 1.01 and (high - low).max() < 1:
            raise self.source.error(
                "its boxes all lie within one pixel, so they look like fractions of the image's size. "
                "Multiply them by the image's width and height."
            )
        return shapely.box(*low, *high)

    def _points(self) -> np.ndarray:
        slide = self.source.slide
        # QuPath's measurement tables count from the corner of the scanned bounds.
        qupath_origin = slide.bounds[:2] if slide else (0, 0)
        if described := [pair for pair in (("x", "y"), ("centre_x", "centre_y")) if self.has(*pair)]:
            return shapely.points(*self._agreed(described))
        if self.has("num_points"):
            self._refuse(
                self.table.numbers("num_points") > 1,
                "is the centre of a set of points, whose own places only a GeoJSON export has",
            )
        if self.has("centroid_x_px", "centroid_y_px"):
            return moved(shapely.points(*self._numbers("centroid_x_px", "centroid_y_px")), qupath_origin)
        if self.has("centroid_x_um", "centroid_y_um"):
            microns = shapely.points(*self._numbers("centroid_x_um", "centroid_y_um"))
            return moved(microns, qupath_origin, 1 / self._mpp())
        if self.has("x_um", "y_um"):
            return shapely.points(*self._numbers("x_um", "y_um") / self._mpp())
        raise self.source.error(
            "points need the columns x and y in pixels, or x_um and y_um in microns. Boxes need x_min, y_min, "
            "x_max and y_max, or x, y, width and height, in pixels. "
            f"Found: {listed(self.table.headers.values())}. Put those names in the first row."
        )

    def _mpp(self) -> float:
        """The pixel size by which the tool turned pixels into microns, which is the one in the image file."""
        slide = self.source.slide
        if slide is None:
            raise self.source.error(
                "its coordinates are in microns. Give its image too, with image= and mpp=."
            )
        given, stated = slide.require_mpp(), open_slide(slide.path).mpp
        if stated and abs(given / stated - 1) > 0.1:
            raise self.source.error(
                f"its coordinates are in microns, but {slide.path.name} states {stated:g} microns per pixel and mpp "
                f"says {given:g}, and either may have been used. Export the shapes in pixels, for example as GeoJSON."
            )
        return stated or given

    def _imagej_scale(self, boxes: np.ndarray) -> float:
        """ImageJ measures a calibrated image in its units without saying so, but its boxes are whole pixels."""

        def are_whole(values: np.ndarray) -> bool:
            return bool((np.abs(values - values.round()) < 0.02).all())

        mpp = self.source.slide.mpp if self.source.slide else None
        if are_whole(boxes) or not mpp or not are_whole(boxes / mpp):
            return 1.0
        self.source.note(f"took its boxes for microns, since they are whole pixels of {mpp:g} microns")
        return 1 / mpp

    def _refuse_rivals(self) -> None:
        """Beside a size, x and y are a box's corner, unless another pair of columns could be."""
        for name in self.frame.columns.drop("x"):
            twin = re.sub(r"(?<![a-z])x|x(?![a-z])", "y", name)
            if twin != name and twin in self.frame and name not in ("x_um", "centroid_x_um"):
                raise self.source.error(
                    f"either {self._spelt('x', 'y')} or {self._spelt(name, twin)} could be a box's corner. "
                    "Name the corner's columns x_min and y_min, or the centre's centre_x and centre_y."
                )

    def _agreed(self, descriptions: Sequence[tuple[str, ...]]) -> np.ndarray:
        """The numbers in the first of several sets of columns for the same thing. Sets that differ are refused."""
        first = self._numbers(*descriptions[0])
        for other in descriptions[1:]:
            if not np.allclose(self._numbers(*other), first, rtol=0, atol=1):
                raise self.source.error(
                    f"{self._spelt(*descriptions[0])} put the shapes in one place, and {self._spelt(*other)} in "
                    "another. Remove or rename the columns that aren't meant."
                )
        return first

    def _numbers(self, *columns: str) -> np.ndarray:
        values = np.array([self.table.numbers(column) for column in columns])
        self._refuse(~np.isfinite(values).all(axis=0), f"needs a number in each of {self._spelt(*columns)}")
        self._refuse_thousands(columns)
        return values

    def _refuse_thousands(self, columns: tuple[str, ...]) -> None:
        """Between tabs, 1.250 may be a spreadsheet's 1250 or ImageJ's three decimals.

        It is a decimal if, as thousands, it would lie outside the image. `Table.numbers` judges other separators.
        """
        if self.table.separator != "\t":
            return
        cells, slide = self.frame[list(columns)].stack(), self.source.slide
        dotted = cells[cells.str.contains(".", regex=False)]
        if dotted.empty or not dotted.str.fullmatch(THOUSANDS).all():
            return
        if slide is None or 1000 * dotted.astype(float).max() <= max(slide.width, slide.height):
            (row, column), cell = next(iter(dotted.items()))
            raise self.source.error(
                f"row {row}, column {self.table.headers[column]}: '{cell}' is ambiguous, since its point could be a "
                "decimal or a thousands separator. Write it without thousands separators, or with one more decimal."
            )

    def _refuse(self, rows: np.ndarray | np.bool, problem: str) -> None:
        if rows.any():
            raise self.source.error(
                f"row {listed(self.frame.index[rows], 5)} {problem}. Correct or remove it."
            )

    def _spelt(self, *columns: str) -> str:
        return listed(self.table.headers[column] for column in columns)
