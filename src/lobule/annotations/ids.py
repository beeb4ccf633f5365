"""Giving every shape an id that doesn't depend on its position in the file.

Readers' grades are joined to shapes by id. If ids counted the shapes, deleting the first outline would hand every
later outline its neighbour's grades. So a shape without an id of its own gets one from its place and size: the id
survives edits to other shapes, and if the shape itself is redrawn its old id is refused as unknown.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import shapely
import xxhash

# Consonants only: no id is a word, or something that a spreadsheet turns into a number or a date.
LETTERS = "bcdfghjklmnpqrstvwxz"
LENGTH = 7
GENERATED = f"[{LETTERS}]{{{LENGTH}}}"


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
    """The last resort, for shapes that are alike in both id and outline: `~2`, `~3` and so on."""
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
    """A sentence for a table that names shapes by their position, or nothing if that isn't the trouble."""
    numbered = any(name.replace(".", "").isdecimal() for name in unknown)
    if not numbered or not pd.Series(list(known), dtype="str").str.contains(f"(?:^|[:~.]){GENERATED}$").any():
        return ""
    return (
        " The annotation file has no ids of its own, and a shape's position can't serve as one, because it changes "
        "when another shape is deleted. Use the ids that `lobule check` shows on its pictures, or put ids in the file."
    )
