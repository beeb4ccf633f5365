"""Telling predictions that a person has worked on from those that nobody has.

Truth is what a person drew or accepted. A predicted shape keeps the origin `predicted` for good, so the origin alone
doesn't say whether it was accepted. Instead the GeoJSON writer stamps each predicted shape with what it was like when
written. The stamps are object metadata, which survives copying and QuPath's import and export, so a file that was
merely saved again still matches its stamps and a corrected one does not.
"""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from lobule.annotations.classes import is_region, label_key

STAMP_KEY = "lobule_as_predicted"
ACCEPTED = "accepted"
"""The stamp of a prediction that a person had already accepted when Lobule wrote it again, as `convert` does."""

# QuPath keeps vertices in single precision and exports two decimals, which moves them by less than this.
ROUNDING_PIXELS = 0.05
SMALLEST_MOVE_PIXELS = 0.5
SAME_POINT_PIXELS = 5
COPIED_REGION_PREFIX = "region-"  # `predict within=` copies the regions that it searched into its output


def stamp_start(label: str, counts: Mapping[str, int]) -> str:
    """How a stamp begins: with the number of predictions that have its label, and the label's checksum."""
    return f"{counts.get(label, 0)} {_checksum(label)} "


def stamp_ends(geometries: np.ndarray) -> pa.Array:
    """How each shape's stamp ends: with its centre and its area."""
    x, y, area = (pa.array(values).cast(pa.string()) for values in _measures(geometries).round(1).T)
    return pc.binary_join_element_wise(x, y, area, " ")


class StampCheck:
    """Compares a file's shapes with their stamps, a batch at a time."""

    def __init__(self) -> None:
        self._changed = False
        self._found: Counter[tuple[int, int]] = Counter()

    def add(self, found: Sequence[object], geometries: np.ndarray, labels: Sequence[object]) -> None:
        """Compare a batch. `found` holds each shape's stamp or None. Raises ValueError if one is malformed."""
        self._changed |= ACCEPTED in found
        rows = [row for row, stamp in enumerate(found) if stamp]
        if self._changed or not rows:
            return
        then = np.array([str(found[row]).split() for row in rows], float).reshape(len(rows), 5)
        is_renamed = then[:, 1] != [_checksum(str(labels[row])) for row in rows]
        self._changed = bool(is_renamed.any() or _have_changed(geometries[rows], then[:, 2:]).any())
        self._found.update(map(tuple, then[:, :2].astype(int).tolist()))

    @property
    def corrected(self) -> bool:
        """Whether any prediction was moved, reshaped, given another class or deleted.

        A label that is missing altogether doesn't count: an export that omits detections looks like that.
        """
        return self._changed or any(found < written for (written, _), found in self._found.items())


def count_unreviewed(shapes: pd.DataFrame) -> int:
    """How many predictions nobody accepted, in one file whose predictions show no sign of editing.

    A person accepts them all by drawing a region of interest in the file, or an object that the model missed.
    """
    predicted = shapes[shapes["origin"] == "predicted"]
    if predicted.empty:
        return 0
    drawn = shapes[(shapes["origin"] == "drawn") & ~shapes["id"].str.startswith(COPIED_REGION_PREFIX)]
    keys = {label_key(label) for label in predicted["label"].unique()}
    added = drawn[drawn["label"].map(label_key).isin(keys)]
    if _mostly_predicted_too(added, predicted):
        return len(predicted)
    return 0 if len(added) or any(map(is_region, drawn["label"].unique())) else len(predicted)


def _mostly_predicted_too(drawn: pd.DataFrame, predicted: pd.DataFrame) -> bool:
    """Whether predictions were only laid over existing outlines for a look, so that objects appear twice."""
    if drawn.empty:
        return False
    outlines = drawn["geometry"].to_numpy()
    reach = np.where(shapely.get_dimensions(outlines) == 0, SAME_POINT_PIXELS, 0)
    tree = shapely.STRtree(predicted["geometry"].to_numpy())
    own, other = tree.query(shapely.point_on_surface(outlines), "dwithin", reach)
    alike = (
        drawn["label"].iloc[own].map(label_key).to_numpy()
        == predicted["label"].iloc[other].map(label_key).to_numpy()
    )
    return len(np.unique(own[alike])) > len(drawn) / 2


def are_same_shapes(before: pd.DataFrame, after: pd.DataFrame) -> bool:
    """Whether two shape tables differ only as QuPath's export makes them, in order, ids and rounding."""
    if len(before) != len(after) or before.empty:
        return len(before) == len(after)
    then, geometries = _measures(before["geometry"].to_numpy()), after["geometry"].to_numpy()
    now = shapely.points(_measures(geometries)[:, :2])
    nearest = shapely.STRtree(shapely.points(then[:, :2])).nearest(now)
    is_renamed = (
        before["label"].map(label_key).to_numpy()[nearest] != after["label"].map(label_key).to_numpy()
    )
    return not (is_renamed.any() or _have_changed(geometries, then[nearest]).any())


def _have_changed(geometries: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Whether each shape was moved or reshaped since it had these `_measures`."""
    drift = np.abs(_measures(geometries) - then)
    is_moved = (drift[:, :2] > SMALLEST_MOVE_PIXELS).any(axis=1)
    return is_moved | (drift[:, 2] > ROUNDING_PIXELS * (shapely.length(geometries) + 2))


def _measures(geometries: np.ndarray) -> np.ndarray:
    """A row per shape: the centre of its bounding box, and its area."""
    bounds = shapely.bounds(geometries)
    return np.column_stack([(bounds[:, :2] + bounds[:, 2:]) / 2, shapely.area(geometries)])


@lru_cache(1024)
def _checksum(label: str) -> int:
    # QuPath respaces "Tumor:Positive", which is no change of class.
    return zlib.crc32(label_key(label).encode()) % 10_000
