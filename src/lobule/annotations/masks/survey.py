"""A first pass over a mask, to learn how its values are used."""

import numpy as np
import pandas as pd

from lobule.annotations.colours import unpacked
from lobule.annotations.masks.picture import MaskPicture
from lobule.annotations.source import Source

JPEG_RIPPLE = 12
NOT_A_MASK = (
    "it looks like a photograph or a probability map, not a mask. "
    "Check that the image and annotation columns aren't swapped, or save the labels as whole numbers."
)


def survey(picture: MaskPicture, source: Source) -> pd.DataFrame:
    """Per value: its `pixels`, how many are `solid` (like all their neighbours), and its `pieces`."""
    count = _count_lossy if picture.lossy else _count_exact
    tables = []
    for block in picture.blocks():
        values = picture.read(block.padded(1))
        if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
            raise source.error(NOT_A_MASK)
        pixels = block.width * block.height
        if (values == values[0, 0]).all():
            table = pd.DataFrame(
                {"pixels": [pixels], "solid": pixels, "pieces": 1}, index=[int(values[0, 0])]
            )
        else:
            table = count(values)
        if len(table) > 64 and table["solid"].sum() < pixels / 4 < table["pieces"].sum():
            raise source.error(NOT_A_MASK)
        tables.append(table)
    return pd.concat(tables).groupby(level=0).sum()


def patches(codes: np.ndarray) -> np.ndarray:
    """Number the side-connected patches of equal, non-zero codes."""
    from skimage.measure import label

    return label(codes, connectivity=1).astype(np.int32)


def _count_exact(padded: np.ndarray) -> pd.DataFrame:
    level = (padded[:, :-2] == padded[:, 1:-1]) & (padded[:, 2:] == padded[:, 1:-1])
    values = padded[1:-1, 1:-1]
    solid = (
        level[:-2] & level[1:-1] & level[2:] & (padded[:-2, 1:-1] == values) & (padded[2:, 1:-1] == values)
    )
    return _tally(values, solid)


def _count_lossy(padded: np.ndarray) -> pd.DataFrame:
    import cv2

    rgb = unpacked(padded).astype(np.uint8)
    calm = cv2.medianBlur(rgb, 3)
    spread = cv2.morphologyEx(calm, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    spread = np.maximum(spread, cv2.absdiff(rgb, calm))
    return _tally(padded[1:-1, 1:-1], (spread.max(axis=2) <= JPEG_RIPPLE)[1:-1, 1:-1])


def _tally(values: np.ndarray, solid: np.ndarray) -> pd.DataFrame:
    codes, found = pd.factorize(values.ravel())
    pieces = patches(codes.reshape(values.shape) + 1).ravel()
    code_of_piece = np.zeros(pieces.max(), np.intp)
    code_of_piece[pieces - 1] = codes
    counted = {"pixels": codes, "solid": codes[solid.ravel()], "pieces": code_of_piece}
    columns = {name: np.bincount(these, minlength=len(found)) for name, these in counted.items()}
    return pd.DataFrame(columns, index=found.astype(np.int64))
