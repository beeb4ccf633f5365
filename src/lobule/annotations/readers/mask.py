"""Binary, index, colour and instance masks, traced into a pixel-exact polygon per object."""

from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

from lobule.annotations.geometry import moved
from lobule.annotations.masks.blends import MARGIN
from lobule.annotations.masks.kinds import meaning_of
from lobule.annotations.masks.picture import MaskPicture
from lobule.annotations.masks.survey import patches
from lobule.annotations.source import Source
from lobule.annotations.stitching import ObjectStitcher, united
from lobule.annotations.table import MaskCover, shape_table
from lobule.frame import Box, Window

FORMAT = "a mask"
SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg")


def read(source: Source) -> pd.DataFrame:
    picture = MaskPicture(source)
    extent = _extent(picture.grid, source)
    meaning = meaning_of(picture, source)
    stitcher, traced = ObjectStitcher(picture.grid), 0
    for block in picture.blocks():
        values = picture.read(block.padded(MARGIN + 1))
        if not values.any():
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
    scale = (extent.width / picture.grid.width, extent.height / picture.grid.height)
    source.cover = MaskCover(meaning.kind, extent)
    labels = map(meaning.label, found.tolist())
    origin = "predicted" if _is_predicted_map(source.path) else "drawn"
    return shape_table(moved(geometries, extent[:2], scale), labels, origin=origin, ids=ids)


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


def _extent(grid: Window, source: Source) -> Box:
    """What the mask covers: the image, or its scanned bounds, as in QuPath's exports."""
    if source.slide is None:
        return Box(0, 0, grid.width, grid.height)
    image = Box(0, 0, source.slide.width, source.slide.height)

    def misfit(box: Box) -> float:
        """How far each side must have been rounded, in mask pixels, for one scale to fit both."""
        return abs(grid.width * box.height - grid.height * box.width) / (box.width + box.height)

    candidates = [box for box in dict.fromkeys([image, source.slide.bounds]) if misfit(box) < 1]
    exact = [box for box in candidates if (box.width, box.height) == (grid.width, grid.height)]
    if not candidates:
        raise source.error(
            f"the mask is {grid.width} × {grid.height} pixels and its image {image.width} × {image.height}, "
            "which is another shape. Pair it with the right image, or export it uncropped."
        )
    if len(candidates) > 1 and not exact:
        source.note("stretched over the whole image, though it would fit the scanned bounds too")
    return (exact or candidates)[0]
