"""The one table of shapes that readers, models and writers share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.labels import is_region
from lobule.errors import listed
from lobule.frame import Box

Kind = Literal["areas", "points"]
DIMENSIONS: dict[Kind, int] = {"areas": 2, "points": 0}
ORIGINS = ("drawn", "predicted")
GEOMETRY_COLUMNS = ("geometry", "nucleus")
NUMBERED = "numbered"  # in `attrs`: the ids merely count the rows, so a reader's are replaced by lasting ones
OWN_COLUMNS = ("id", "label", "origin", "file", "name", "class_index", *GEOMETRY_COLUMNS)


def geometry_array(geometries: Iterable[Any]) -> np.ndarray:
    if isinstance(geometries, np.ndarray | pd.Series):
        return np.array(geometries, dtype=object)
    return np.fromiter(geometries, dtype=object)


def shape_table(
    geometries: Iterable[Any],
    labels: str | Iterable[Any],
    *,
    origin: str | Iterable[str],
    ids: Iterable[Any] | None = None,
    **columns: Any,
) -> pd.DataFrame:
    """Build a shape table. `labels` and `origin` may be one text for all; ids default to 1, 2, ..."""
    geometry = geometry_array(geometries)

    def text(values: str | Iterable[Any]) -> pd.Series:
        return pd.Series([values] * len(geometry) if isinstance(values, str) else list(values), dtype="str")

    table = pd.DataFrame(
        {
            "id": text(range(1, len(geometry) + 1) if ids is None else ids).array,
            "label": text(labels).array,
            "geometry": geometry,
            "origin": text(origin).array,
            "file": np.zeros(len(geometry), np.int32),
            **{name: getattr(values, "array", values) for name, values in columns.items()},
        }
    )
    table.attrs = {NUMBERED: True} if ids is None else {}
    return table


def of_kind(shapes: pd.DataFrame, kind: Kind) -> pd.DataFrame:
    """The areas or the points. Lines are neither."""
    return shapes[shapely.get_dimensions(shapes["geometry"].to_numpy()) == DIMENSIONS[kind]]


class MaskCover(NamedTuple):
    """What a mask says beyond its shapes: that `extent` was reviewed, and is blank elsewhere."""

    kind: str
    extent: Box


@dataclass(eq=False)
class Annotations:
    """The shapes of one slide, from all its files. `masks` and `unreviewed` are keyed by position in `files`."""

    shapes: pd.DataFrame
    files: tuple[Path, ...] = ()
    notes: list[str] = field(default_factory=list)
    masks: dict[int, MaskCover] = field(default_factory=dict)
    unreviewed: dict[int, int] = field(default_factory=dict)
    """For each file that holds predictions which nobody has accepted, how many."""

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
