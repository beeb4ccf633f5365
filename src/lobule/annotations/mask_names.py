"""What black and white masks stand for: a class each, named by its file, or objects drawn in black."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.classes import FOREGROUND, label_key
from lobule.annotations.source import Source
from lobule.errors import UserError, listed

_GAPS = re.compile(r"[ _.-]+")
_NO_CLASS = re.compile(
    r"masks?|gt|ground|truths?|groundtruths?|labels?|annotations?|seg|segmentations?|binary|ome"
)
FOLDERS_SEARCHED = 2

# White that looks like a background: its share of the image and of the border, and the black islands in it.
SHEET_AREA, SHEET_BORDER, FEWEST_ISLANDS, SMALLEST_ISLAND = 2 / 3, 3 / 4, 3, 9


def has_one_class(shapes: pd.DataFrame) -> bool:
    """Whether a mask's values don't name classes: black and white, zeros and ones, or instances."""
    return set(shapes["label"].unique()) <= {FOREGROUND, "1"}


def class_names(masks: Sequence[Path], image: Path | None) -> list[str]:
    """A class for each mask of one image, from the files' names, or else from their folders' names."""
    for depth in range(1, FOLDERS_SEARCHED + 2):
        titles = [path.stem if depth == 1 else ("", "", *path.absolute().parts)[-depth] for path in masks]
        if image:
            names = [_class_in(title, re.sub(r"(?i)\.ome$", "", image.stem)) for title in titles]
        else:
            shared = set.intersection(*(set(_GAPS.split(title)) for title in titles)) if titles[1:] else set()
            names = [_class_in(title, "_".join(sorted(shared))) for title in titles]
        if all(names) and len(set(map(label_key, names))) == len(names):
            return names
    raise UserError(
        f"{listed(masks)}: each of these masks marks one class, but the names don't say which. Name them "
        "IMAGE_CLASS.png, or put each class in a folder of its name."
    )


def _class_in(title: str, image_stem: str) -> str:
    """What is left of a name without the image's name and words such as `mask`."""
    words, of_image = _GAPS.split(title), _GAPS.split(image_stem.casefold())
    folded = [word.casefold() for word in words]
    start = next((n for n in range(len(words)) if folded[n : n + len(of_image)] == of_image), None)
    if start is None:  # mask_07_stroma for image_07
        words = [word for word in words if word.casefold() not in of_image]
    else:
        del words[start : start + len(of_image)]
    return "_".join(word for word in words if word and not _NO_CLASS.fullmatch(word.casefold()))


def refuse_black_on_white(shapes: pd.DataFrame, source: Source) -> None:
    """Refuse a white mask with black islands, in which either colour could be the objects."""
    if source.cover is None or source.masks != "auto" or not source.black_and_white or shapes.empty:
        return
    geometries, extent = shapes["geometry"].to_numpy(), source.cover.extent
    sheet = geometries[np.argmax(shapely.area(geometries))]
    if sheet.area < SHEET_AREA * extent.width * extent.height:
        return
    border = shapely.box(*extent.corners).buffer(-0.25, join_style="mitre").boundary
    islands = (
        shapely.area(shapely.polygons(shapely.get_rings(shapely.get_parts(sheet))[1:])) >= SMALLEST_ISLAND
    )
    if islands.sum() >= FEWEST_ISLANDS and (border & sheet).length >= SHEET_BORDER * border.length:
        raise source.error(
            f"it shows {islands.sum()} black islands on a white ground, so the objects may be the black ones. "
            "Set masks=inverted if they are, or masks=binary if white marks the class."
        )
