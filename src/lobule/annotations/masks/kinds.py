"""Deciding what a mask's values mean.

A label follows from the pixel's value wherever it can, so that it is the same in every file of a cohort:
1 is "1" whether or not this file also holds a 2. What the values leave open is refused.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lobule.annotations.colours import exact_name, nearest_name, unpacked
from lobule.annotations.labels import FOREGROUND
from lobule.annotations.masks.blends import MOST_COLOURS, main_colours, snapped
from lobule.annotations.masks.picture import GREY, MaskPicture
from lobule.annotations.masks.survey import NOT_A_MASK, survey
from lobule.annotations.source import Source
from lobule.errors import listed

MASK_KINDS = ("auto", "binary", "index", "colour", "instance", "inverted", "per_class")
SURELY_OBJECTS, PERHAPS_OBJECTS = 12, 6  # values that are one piece each
FAINT = 32  # grey levels below this are invisible, so they are indices and not shading


class Meaning(NamedTuple):
    kind: str
    codes: Callable[[np.ndarray], np.ndarray]  # from pixel values; 0 is blank
    label: Callable[[int], str] = lambda _: FOREGROUND


def meaning_of(picture: MaskPicture, source: Source) -> Meaning:
    """How to turn this mask's pixels into labelled shapes."""
    if source.masks not in ("inverted", "per_class"):
        return _meaning(picture, source)
    # Both are binary masks. The copy shares the notes.
    as_binary = _meaning(picture, replace(source, masks="binary"))
    if source.masks == "per_class" or picture.alpha_only:
        return as_binary
    return Meaning("binary", lambda values: ~as_binary.codes(values))


def _meaning(picture: MaskPicture, source: Source) -> Meaning:
    kind = source.masks
    if picture.lossy and kind in ("index", "instance"):
        raise source.error(
            f"JPEG compression changes the numbers in an {kind} mask. Export it as PNG or TIFF."
        )
    counts = survey(picture, source)
    if picture.palette is not None and kind != "index" and (kind == "colour" or not picture.inverting_lut):
        # Image optimisers order the palette anew in each file, which shows when black isn't first.
        black = counts.index[picture.palette[counts.index] == 0]
        if kind == "colour" or (black.to_numpy().any() and picture.palette[0] != 0):
            picture.coloured = True
            counts = survey(picture, source)
    if picture.clear_seen and not counts.index.to_numpy().any():
        picture.alpha_only = True
        return Meaning("binary", lambda values: values)
    if picture.lossy:
        return _lossy(counts, source)
    colours = counts.index.to_numpy()
    if picture.coloured and (kind == "colour" or (colours != (colours & 255) * GREY).any()):
        return _coloured(counts, source)
    return _numbered(counts, GREY if picture.coloured else 1, picture, source)


def _numbered(counts: pd.DataFrame, step: int, picture: MaskPicture, source: Source) -> Meaning:
    kind, marked = source.masks, counts.drop(index=0, errors="ignore")
    levels, solid = marked.index.to_numpy() // step, marked["solid"].to_numpy() > 0
    shades = (levels >= FAINT) & (levels <= 255 - FAINT)
    smoothed = (
        picture.palette is None and shades.sum() >= 3 and not solid[shades].any() and levels.max() <= 255
    )
    if kind == "colour":
        return Meaning(kind, lambda values: values, lambda level: exact_name(level * GREY))
    if kind in ("auto", "binary") and smoothed and (kind == "binary" or levels.max() > 255 - FAINT):
        source.note("cut its soft edges at half intensity")
        return Meaning("binary", lambda values: values > (levels.max() // 2) * step)
    if kind == "auto":
        white = levels.tolist() in ([], [255], [65535])
        kind = "binary" if white else _classes_or_objects(marked, "index", picture.dtype.itemsize > 1, source)
        if kind == "index" and picture.palette is not None and not picture.coloured:
            legend = listed(f"{level} is {exact_name(picture.palette[level])}" for level in counts.index)
            source.note(f"read by palette index ({legend}); set masks=colour to go by colour")
    if kind == "binary":
        return Meaning(kind, lambda values: values != 0)
    return Meaning(kind, lambda values: values // step, str if kind == "index" else lambda _: FOREGROUND)


def _coloured(counts: pd.DataFrame, source: Source) -> Meaning:
    kind, marked = source.masks, counts.drop(index=0, errors="ignore")
    if kind == "index":
        raise source.error("an index mask has one number per pixel, but this has colours. Set masks=colour.")
    thin = (marked["solid"] == 0).sum()
    if kind != "instance" and thin >= 3 and thin > len(marked) - thin > 0:
        source.note(f"took {thin} colours that fill no area for blends of their neighbours")
        return _blended(main_colours(counts, 16), exact_name, source)
    if kind == "auto":
        kind = _classes_or_objects(marked, "colour", False, source)
    if kind == "binary":
        return Meaning(kind, lambda values: values != 0)
    return Meaning(kind, lambda values: values, exact_name if kind == "colour" else lambda _: FOREGROUND)


def _classes_or_objects(marked: pd.DataFrame, classes: str, wide: bool, source: Source) -> str:
    """Objects have one piece each. Classes have few values, and usually 8 bits."""
    count, one_piece_each = len(marked), (marked["pieces"] == 1).mean() >= 0.75
    if one_piece_each and count >= SURELY_OBJECTS:
        return "instance"
    if count > MOST_COLOURS or (one_piece_each and count >= (2 if wide else PERHAPS_OBJECTS)):
        raise source.error(
            f"its {count} values could be classes or single objects. Set masks={classes} or masks=instance "
            "(or masks=binary if they all mean the same)."
        )
    if one_piece_each and count > 1:
        source.note(f"read its {count} values as classes; set masks=instance if they are single objects")
    return classes


def _lossy(counts: pd.DataFrame, source: Source) -> Meaning:
    rgb, pixels = unpacked(counts.index.to_numpy()), counts["pixels"].to_numpy()
    if 0 < rgb.max() < FAINT:
        raise source.error(
            "JPEG compression has changed this mask's small numbers. Export it as PNG or TIFF."
        )
    # Away from edges JPEG repeats a flat colour exactly, which a photograph doesn't.
    colours = main_colours(counts, 64) if pixels.max() > pixels.sum() / 10 else None
    black_and_white = colours is not None and {*map(nearest_name, colours)} <= {"black", "white"}
    tinted = pixels[np.ptp(rgb, axis=1) > 64].sum()
    if black_and_white and not tinted and source.masks != "colour":
        return Meaning("binary", lambda values: values >> 8 & 255 > 127)
    if black_and_white and tinted:
        raise source.error("JPEG compression has blurred the colours of its small shapes. Export it as PNG.")
    return _blended(colours, nearest_name, source)


def _blended(colours: list[int] | None, name: Callable[[int], str], source: Source) -> Meaning:
    if not colours:
        raise source.error(NOT_A_MASK)
    names = [name(colour) for colour in colours]
    if len(set(names)) < len(names):
        shades = listed(f"#{colour:06x}" for colour in colours if names.count(name(colour)) > 1)
        raise source.error(f"JPEG can't keep {shades} apart. If this is a mask, export it as PNG.")
    code_of = np.array([0 if label == "black" else code for code, label in enumerate(names, 1)], np.uint8)
    if source.masks == "binary":
        return Meaning("binary", lambda values: code_of[snapped(values, colours)] != 0)
    return Meaning("colour", lambda values: code_of[snapped(values, colours)], lambda code: names[code - 1])
