"""Binary, index, colour and instance masks, traced into a pixel-exact polygon per object."""

from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

from lobule.annotations.mask_values import MARGIN, MaskPicture, meaning_of, patches
from lobule.annotations.source import Source
from lobule.annotations.stitching import ObjectStitcher, united
from lobule.annotations.table import MaskCover, shape_table
from lobule.frame import Box

FORMAT = "a mask"
SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".npy")


def read(source: Source) -> pd.DataFrame:
    """Trace the mask a block at a time. In an instance mask, each object's number becomes its id."""
    picture = MaskPicture(source)
    meaning = meaning_of(picture, source)
    source.black_and_white = (meaning.kind == "binary" and not picture.alpha_only) or picture.one_bit
    stitcher, traced = ObjectStitcher(picture.grid), 0
    for block in picture.blocks():
        values = picture.read(block.padded(MARGIN + 1))
        if not values.any() and source.masks != "inverted":
            continue
        codes = meaning.codes(values)[MARGIN + 1 : -MARGIN, MARGIN + 1 : -MARGIN]
        codes = codes.astype(np.int64) if codes.dtype.kind == "f" else codes
        objects = patches(codes)
        source.limit_shapes(traced := traced + int(objects.max()))
        stitcher.add(int(block.x), int(block.y), objects, codes[:-1, :-1])
    geometries, found = stitcher.take(last=True)
    ids = None
    if meaning.kind == "instance":
        geometries, found = united(geometries, found), np.unique(found)
        ids = found.tolist()
    source.canvas, source.orientation = (picture.grid.width, picture.grid.height), picture.orientation
    source.cover = MaskCover(meaning.kind, Box(0, 0, *source.canvas), meaning.palette)
    labels = map(meaning.label, found.tolist())
    predicted = _is_predicted_map(source.path)
    source.frame = "stored" if predicted else None
    return shape_table(geometries, labels, origin="predicted" if predicted else "drawn", ids=ids)


def _is_predicted_map(path: Path) -> bool:
    """Whether this is a label map as `predict` wrote it. An editor that saves it again replaces the software tag."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.software == "Lobule" and "0 = background" in page.description
    except tifffile.TiffFileError:  # another format under this ending
        return False
