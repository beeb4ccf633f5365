"""The one table of shapes that readers, models and writers share, and the ids of its rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
import xxhash
from pandas.api.extensions import ExtensionArray

from lobule.annotations.classes import is_region
from lobule.errors import listed
from lobule.frame import Box

Kind = Literal["areas", "points"]
DIMENSIONS: dict[Kind, int] = {"areas": 2, "points": 0}
ORIGINS = ("drawn", "predicted")
GEOMETRY_COLUMNS = ("geometry", "nucleus")
NUMBERED = "numbered"  # a key of `attrs`: the ids only count the rows, so `read_annotations` replaces them
OWN_COLUMNS = ("id", "label", "origin", "file", "name", "class_index", *GEOMETRY_COLUMNS)

# Consonants only: no id is a word, or something that a spreadsheet turns into a number or a date.
LETTERS = "bcdfghjklmnpqrstvwxz"
LENGTH = 7
GENERATED = f"[{LETTERS}]{{{LENGTH}}}"


def geometry_array(geometries: Iterable[Any]) -> np.ndarray:
    """A one-dimensional object array of the geometries, as shapely's vectorised functions take."""
    if isinstance(geometries, np.ndarray | pd.Series):
        return np.array(geometries, dtype=object)
    return np.fromiter(geometries, dtype=object)


def counted_ids(first: int, count: int) -> pa.Array:
    """So many whole numbers from `first` on, as text."""
    return pa.array(np.arange(first, first + count)).cast(pa.large_string())


def shape_table(
    geometries: Iterable[Any],
    labels: str | Iterable[Any],
    *,
    origin: str | Iterable[str],
    ids: Iterable[Any] | None = None,
    **columns: Any,
) -> pd.DataFrame:
    """Build a shape table: a row per shape, with the columns `id`, `label`, `geometry`, `origin` and `file`.

    Args:
        geometries: Shapely geometries in level-0 pixels.
        labels: A label per shape, or one for all.
        origin: "drawn" or "predicted", per shape or for all.
        ids: An id per shape. By default they are 1, 2, ...
        columns: Any further columns, such as `score`.
    """
    geometry = geometry_array(geometries)

    def text(values: str | Iterable[Any]) -> ExtensionArray:
        if isinstance(values, str):
            return pd.array([values], "str").repeat(len(geometry))
        return pd.array(values if isinstance(values, ExtensionArray) else list(values), "str")

    table = pd.DataFrame(
        {
            "id": text(counted_ids(1, len(geometry)).to_pandas().array if ids is None else ids),
            "label": text(labels),
            "geometry": geometry,
            "origin": text(origin),
            "file": np.zeros(len(geometry), np.int32),
            **{name: getattr(values, "array", values) for name, values in columns.items()},
        }
    )
    table.attrs = {NUMBERED: True} if ids is None else {}
    return table


def of_kind(shapes: pd.DataFrame, kind: Kind) -> pd.DataFrame:
    """The rows of a shape table that are areas, or those that are points. Lines are neither."""
    return shapes[shapely.get_dimensions(shapes["geometry"].to_numpy()) == DIMENSIONS[kind]]


class MaskCover(NamedTuple):
    """What a mask says beyond its shapes: that `extent` was reviewed, and is blank elsewhere."""

    kind: str
    extent: Box
    palette: tuple[tuple[int, str], ...] = ()
    """Each index in use and its colour, if Lobule chose to read a paletted mask by index."""


@dataclass(eq=False)
class Annotations:
    """The shapes of one slide, from all its files. `masks` and `unreviewed` are keyed by position in `files`."""

    shapes: pd.DataFrame
    files: tuple[Path, ...] = ()
    notes: list[str] = field(default_factory=list)
    masks: dict[int, MaskCover] = field(default_factory=dict)
    unreviewed: dict[int, int] = field(default_factory=dict)
    """The number of predicted shapes that nobody has accepted, in each file that has any."""

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def title(self) -> str:
        """How messages refer to these annotations."""
        return listed(self.files) or "The annotations"

    @property
    def unreviewed_predictions(self) -> int:
        """How many shapes a model wrote that no person has since accepted.

        A person accepts a file's predictions by correcting any of them, by adding an object that the model
        missed, or by drawing a region of interest in the same file.
        """
        return sum(self.unreviewed.values())

    def labels(self, kind: Kind = "areas") -> list[str]:
        """The distinct labels, sorted, without regions of interest."""
        return sorted(label for label in of_kind(self.shapes, kind)["label"].unique() if not is_region(label))


# Readers' grades are joined to shapes by id. If ids counted the shapes, deleting the first outline would hand every
# later outline its neighbour's grades. So a shape without an id of its own gets one from its place and size: that id
# survives edits to other shapes, and if the shape itself is redrawn its old id is refused as unknown.


def content_ids(geometries: pd.Series) -> pd.Series:
    """An id from each shape's bounding box and area, to a tenth of a pixel. Its label plays no part."""
    shapes = geometries.to_numpy()
    content = np.rint(np.column_stack([shapely.bounds(shapes), shapely.area(shapes)]) * 10) + 0.0  # no -0.0
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, content.astype("<f8")), np.uint64, len(shapes))
    base = np.uint64(len(LETTERS))
    digits = hashes[:, None] // base ** np.arange(LENGTH, dtype=np.uint64) % base
    return pd.Series(np.array(list(LETTERS))[digits].view(f"U{LENGTH}")[:, 0], geometries.index, "str")


def distinct_ids(own: pd.Series, geometries: pd.Series) -> pd.Series:
    """The file's own ids, with blank ones filled in and repeated ones told apart by their shapes."""
    blank = own == ""
    if (unsettled := blank | own.duplicated(keep=False)).any():
        made = content_ids(geometries[unsettled])
        own = own.mask(unsettled, made.where(blank, own[unsettled] + "~" + made))
    return numbered_repeats(own)


def numbered_repeats(ids: pd.Series) -> pd.Series:
    """Add `~2`, `~3` and so on to ids that repeat, as they do for shapes with the same id and outline."""
    while (repeated := ids.duplicated()).any():
        ids = ids.mask(repeated, ids + "~" + (ids.groupby(ids).cumcount() + 1).astype("str"))
    return ids


def apart_from(earlier: pd.Series, ids: pd.Series, stem: str) -> pd.Series:
    """A later file's ids, with its stem in front if they clash with an earlier file's.

    If two files both number their shapes, all of the later one's get the stem. Otherwise its shape 1 would take
    over the id 1 as soon as the earlier file's shape 1 was deleted.
    """
    clashes = ids.isin(earlier)
    if not ids[clashes].str.fullmatch(GENERATED).all():
        return f"{stem}:" + ids
    return ids.mask(clashes, f"{stem}:" + ids)


def unknown_id_advice(unknown: Iterable[str], known: Iterable[str]) -> str:
    """A sentence to add to the error for unknown ids, if they look like positions in a file without ids."""
    numbered = any(name.replace(".", "").isdecimal() for name in unknown)
    if not numbered or not pd.Series(list(known), dtype="str").str.contains(f"(?:^|[:~.]){GENERATED}$").any():
        return ""
    return (
        " The annotation file has no ids of its own, and a shape's position can't serve as one, because it changes "
        "when another shape is deleted. Use the ids that `lobule check` shows on its pictures, or put ids in the file."
    )
