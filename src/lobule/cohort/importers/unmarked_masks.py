"""Masks whose names don't say that they are masks, as `P1_tumour.png` beside `P1.png`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lobule.cohort.importers.names import PICTURES, NamedFile, could_name_class

MOST_PIXELS = 50_000_000
# A colour picture that is larger than this is not worth decoding: two colours would compress far better.
_MOST_BYTES_PER_COLOUR_PIXEL = 0.25


def unmarked_masks(images: Sequence[NamedFile]) -> list[NamedFile]:
    """The pictures that are named like a class of another image, and hold only black and one other value."""
    names = Counter(name for image in images for name in {image.name, image.core})
    in_folder = Counter(image.place for image in images)

    def is_named_as_class(file: NamedFile) -> bool:
        in_class_folder = names[file.name] > 1 and any(map(could_name_class, file.folders[-1:]))
        in_own_folder = bool(file.place) and (in_folder[file.place] > 1 or file.place[-1] in names)
        return (
            in_class_folder
            or (in_own_folder and could_name_class(file.name))
            or any(image in names for image, _ in file.image_and_class())
        )

    return [f for f in images if f.has_suffix(PICTURES) and is_named_as_class(f) and _is_binary(f.path)]


def _is_binary(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            pixels = picture.width * picture.height
            too_rich = (
                len(picture.getbands()) > 1 and path.stat().st_size > pixels * _MOST_BYTES_PER_COLOUR_PIXEL
            )
            if pixels > MOST_PIXELS or too_rich:
                return False
            values = np.asarray(picture.convert("L") if len(picture.getbands()) > 1 else picture)
    except (OSError, ValueError, Image.DecompressionBombError):  # `check` says what is wrong with such a file
        return False
    return not values.min() and bool(((values == 0) | (values == values.max())).all())
