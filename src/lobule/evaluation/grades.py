"""Grades' numbers, which predicted lesion is which drawn one, and a patient's grade."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.labels import label_key
from lobule.errors import UserError
from lobule.evaluation.objects import MATCH_IOU

# The name of the manifest's column, and the value that Wetstein et al. chose.
PERCENTILE, PRESET_PERCENTILE = "percentile", 80.0
NUMBERS = {"low": 1, "intermediate": 2, "moderate": 2, "high": 3, "i": 1, "ii": 2, "iii": 3, "iv": 4, "v": 5}


def grade_number(name: str) -> int | None:
    """2 for `2`, `G2`, `Grade II` or `intermediate`."""
    key = re.sub(r"nuclear|grade|dcis|^g(?=\d)|[-_:]", "", label_key(name))
    return int(key) if key.isdecimal() else NUMBERS.get(key)


def grade_numbers(names: Sequence[str]) -> list[int]:
    """What stands for each grade in a shape's `grade` measurement: its own number, or else its place from 1."""
    numbers = [number for number in map(grade_number, names) if number is not None]
    return numbers if len(set(numbers)) == len(names) else list(range(1, len(names) + 1))


def match_lesions(drawn: pd.DataFrame, predicted: pd.DataFrame) -> pd.DataFrame:
    """One-to-one pairs of row positions, `drawn` and `predicted`, whose `iou` is above one half."""
    first, second = drawn["geometry"].to_numpy(), predicted["geometry"].to_numpy()
    rows, partners = shapely.STRtree(second).query(first, predicate="intersects")
    common = shapely.area(shapely.intersection(first[rows], second[partners]))
    iou = common / (shapely.area(first[rows]) + shapely.area(second[partners]) - common)
    same_id = drawn["id"].to_numpy()[rows] == predicted["id"].to_numpy()[partners]
    pairs = pd.DataFrame({"drawn": rows, "predicted": partners, "iou": iou})
    # Outlines may overlap each other, and then one can match two.
    pairs = pairs.iloc[np.lexsort((~same_id, -iou.round(6)))]
    return pairs[pairs["iou"] > MATCH_IOU].drop_duplicates("drawn").drop_duplicates("predicted")


def read_percentile(given: object) -> float:
    text = str(PRESET_PERCENTILE if given in (None, "") else given)
    percentile = float(pd.to_numeric(text.replace(",", "."), errors="coerce"))
    if not 0 <= percentile <= 100:
        raise UserError(f"percentile={given} is out of range. It must be from 0 to 100.")
    return percentile


def grade_at(counts: np.ndarray, percentile: float) -> int:
    """The index of the grade that the lesion at this percentile has, by nearest rank. 100 is the highest."""
    rank = max(1, np.ceil(percentile / 100 * counts.sum() - 1e-9))
    return int(np.searchsorted(counts.cumsum(), rank))
