"""Deciding whether a mask is binary, or holds class indices, colours or instances.

A label follows from the pixel's value wherever it can, so that it is the same in every file of a cohort: 1 is "1"
whether or not this file also holds a 2. What the values leave open is refused.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import pandas as pd

from lobule.annotations.classes import FOREGROUND, exact_name, nearest_name, packed, unpacked
from lobule.annotations.source import Source
from lobule.errors import listed
from lobule.frame import Window
from lobule.slides import open_raster
from lobule.slides.picture import exif_orientation, is_one_bit

BLOCK_SIDE = 2048
GREY = 0x010101  # times a grey level, it gives that grey as 0xRRGGBB

JPEG_RIPPLE = 12  # grey levels by which JPEG makes a flat colour vary
NOT_A_MASK = (
    "it looks like a photograph or a probability map, not a mask. "
    "Check that the image and annotation columns aren't swapped, or save the labels as whole numbers."
)

REACH = 3  # pixels from a blend to the colours that it may be made of
MARGIN = REACH + 2
FEWEST_SOLID = 8  # solid pixels that make a colour a class
MOST_COLOURS = 32

MASK_KINDS = ("auto", "binary", "index", "colour", "instance", "inverted", "per_class")
SURELY_OBJECTS, PERHAPS_OBJECTS = 12, 6  # so many values of one piece each suggest instances
FAINT = 32  # grey levels below this are invisible, so they are indices and not shading


class _ArrayRaster:
    """A .npy file with the part of `Raster`'s interface that masks need. It is mapped, and never unpickled."""

    lossy, palette = False, None

    def __init__(self, source: Source) -> None:
        try:
            array: np.ndarray = np.lib.format.open_memmap(source.path, mode="r")
        except (ValueError, SyntaxError, TokenError) as problem:
            raise source.error(
                f"not an array of numbers ({problem}). Pickled objects, such as Cellpose's _seg.npy, aren't opened, "
                "since they can run code. Save the mask alone, with numpy.save."
            ) from None
        array = array[0] if array.ndim == 3 and len(array) == 1 else array
        array = array[..., None] if array.ndim == 2 else array
        is_rgb = (
            array.ndim == 3 and array.shape[2] == 3 and array.dtype == np.uint8 and array.max(initial=0) != 1
        )
        if array.dtype.kind not in "biuf" or not array.size or not (is_rgb or array.shape[2:] == (1,)):
            raise source.error(
                f"it holds {array.dtype} values of shape {array.shape}, and a mask is numbers of shape "
                "(height, width). Save each image's mask, or each class's, as a file of its own."
            )
        self._array = array
        self.height, self.width, self.channels = array.shape
        self.dtype = np.dtype(np.uint8) if array.dtype == bool else array.dtype.newbyteorder("=")

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        samples = np.array(self._array[y : y + height, x : x + width], self.dtype)
        return samples * np.uint8(255) if self._array.dtype == bool else samples


class MaskPicture:
    """A mask file, read as one number per pixel whatever its channels.

    The numbers are 0xRRGGBB if `coloured`, and otherwise the file's own. Transparent pixels are 0.
    """

    def __init__(self, source: Source) -> None:
        is_array = source.path.suffix.lower() == ".npy"
        self._raster = raster = _ArrayRaster(source) if is_array else open_raster(source.path)
        self.orientation = 1 if is_array else exif_orientation(source.path)
        self.grid = Window(0, 0, raster.width, raster.height)
        self.lossy: bool = raster.lossy
        self.dtype = np.dtype(raster.dtype)
        if raster.channels > 4 or (raster.channels > 2 and self.dtype != np.uint8):
            raise source.error("a mask needs one channel, or 8-bit RGB. Save it with one number per pixel.")
        # Padded, since a file may use indices that its palette lacks.
        self.palette = None if raster.palette is None else np.pad(packed(raster.palette), (0, 256))
        # ImageJ shows masks through a ramp from white to black, while its objects are 255 all the same.
        ramp = np.arange(255, -1, -1) * GREY
        self.inverting_lut = self.palette is not None and np.array_equal(self.palette[:256], ramp)
        self.one_bit = not is_array and is_one_bit(source.path)
        self.coloured: bool = raster.channels > 2 or self.lossy
        self.has_alpha: bool = raster.channels in (2, 4)
        self.alpha_only = False  # for masks drawn in black on a clear sheet
        self.clear_seen = False

    def blocks(self) -> Iterator[Window]:
        """The squares in which the mask is read, so that a large one is never in memory whole."""
        return (block for _, _, block in self.grid.blocks(BLOCK_SIDE))

    def read(self, window: Window) -> np.ndarray:
        """The window's values. Beyond the picture, its edge is repeated."""
        x, y, right, bottom = map(int, window.corners)
        left, top = max(x, 0), max(y, 0)
        width, height = min(right, self.grid.width) - left, min(bottom, self.grid.height) - top
        pixels = self._raster.read(left, top, width, height)
        values = packed(pixels[..., :3]) if pixels.shape[2] > 2 else pixels[..., 0]
        if self.coloured and pixels.shape[2] <= 2:
            values = values.astype(np.int32) * GREY if self.palette is None else self.palette[values]
        if self.has_alpha:
            opaque = pixels[..., -1] > 0
            self.clear_seen |= not opaque.all()
            values = opaque.astype(np.uint8) if self.alpha_only else values * opaque
        return np.pad(values, ((top - y, bottom - top - height), (left - x, right - left - width)), "edge")


class Meaning(NamedTuple):
    """How to read a mask: its `kind`, the code for each pixel value, and the label for each code."""

    kind: str
    codes: Callable[[np.ndarray], np.ndarray]  # from pixel values; 0 is blank
    label: Callable[[int], str] = lambda _: FOREGROUND
    palette: tuple[tuple[int, str], ...] = ()  # as in `MaskCover`


def meaning_of(picture: MaskPicture, source: Source) -> Meaning:
    """Decide how to read this mask, from its values and the setting `masks`."""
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
    counts = _survey(picture, source)
    if picture.palette is not None and kind != "index" and (kind == "colour" or not picture.inverting_lut):
        # Image optimisers order the palette anew in each file, which shows when black isn't first.
        black = counts.index[picture.palette[counts.index] == 0]
        if kind == "colour" or (black.to_numpy().any() and picture.palette[0] != 0):
            picture.coloured = True
            counts = _survey(picture, source)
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
    """The meaning of a grey or paletted mask. `step` is the value of level 1, which is `GREY` in an RGB file."""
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
    palette: tuple[tuple[int, str], ...] = ()
    if kind == "auto":
        white = levels.tolist() in ([], [255], [65535])
        kind = "binary" if white else _classes_or_objects(marked, "index", picture.dtype.itemsize > 1, source)
        if picture.palette is not None and not picture.coloured and not picture.inverting_lut:
            # Where the other values are all one class, only the background's colour matters.
            in_use = [level for level in counts.index.tolist() if kind == "index" or level == 0]
            palette = tuple((level, exact_name(picture.palette[level])) for level in in_use)
        if kind == "index" and palette:
            legend = listed(f"{level} is {colour}" for level, colour in palette)
            source.note(f"read by palette index ({legend}); set masks=colour to go by colour")
    if kind == "binary":
        return Meaning(kind, lambda values: values != 0, palette=palette)
    return Meaning(
        kind, lambda values: values // step, str if kind == "index" else lambda _: FOREGROUND, palette
    )


def _coloured(counts: pd.DataFrame, source: Source) -> Meaning:
    kind, marked = source.masks, counts.drop(index=0, errors="ignore")
    if kind == "index":
        raise source.error("an index mask has one number per pixel, but this has colours. Set masks=colour.")
    thin = (marked["solid"] == 0).sum()
    if kind != "instance" and thin >= 3 and thin > len(marked) - thin > 0:
        source.note(f"took {thin} colours that fill no area for blends of their neighbours")
        return _blended(_main_colours(counts, 16), exact_name, source)
    if kind == "auto":
        kind = _classes_or_objects(marked, "colour", False, source)
    if kind == "binary":
        return Meaning(kind, lambda values: values != 0)
    return Meaning(kind, lambda values: values, exact_name if kind == "colour" else lambda _: FOREGROUND)


def _classes_or_objects(marked: pd.DataFrame, classes: str, wide: bool, source: Source) -> str:
    """Tell instances, which have one piece each, from classes, which have few values and usually 8 bits."""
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
    """The meaning of a mask that was saved as JPEG."""
    rgb, pixels = unpacked(counts.index.to_numpy()), counts["pixels"].to_numpy()
    if 0 < rgb.max() < FAINT:
        raise source.error(
            "JPEG compression has changed this mask's small numbers. Export it as PNG or TIFF."
        )
    # Away from edges JPEG repeats a flat colour exactly, which a photograph doesn't.
    colours = _main_colours(counts, 64) if pixels.max() > pixels.sum() / 10 else None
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
        return Meaning("binary", lambda values: code_of[_snapped(values, colours)] != 0)
    return Meaning("colour", lambda values: code_of[_snapped(values, colours)], lambda code: names[code - 1])


# A first pass over a mask, to learn how its values are used.


def _survey(picture: MaskPicture, source: Source) -> pd.DataFrame:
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


# Colour masks whose edges JPEG or anti-aliasing has blended.


def _main_colours(counts: pd.DataFrame, radius: float) -> list[int] | None:
    """The colours that fill areas, each standing for all within `radius`. None if they form a continuum."""
    solid = counts["solid"][counts["solid"] > 0].sort_values(ascending=False, kind="stable")
    rgb, weights = unpacked(solid.index.to_numpy()), solid.to_numpy()
    colours: list[int] = []
    close = total = 0
    left = np.arange(len(solid))
    for _ in range(8 * MOST_COLOURS):
        if weights[left].sum() < FEWEST_SOLID:
            return colours if close >= total * 0.6 and len(colours) <= MOST_COLOURS else None
        distances = np.linalg.norm(rgb[left] - rgb[left[0]], axis=1)
        if (members := weights[left[distances <= radius]].sum()) >= FEWEST_SOLID:
            if colours:  # the commonest colour is even in a photograph too, where it is glass
                close, total = close + weights[left[distances <= radius / 3]].sum(), total + members
            colours.append(int(solid.index[left[0]]))
        left = left[distances > radius]
    return None


def _snapped(values: np.ndarray, colours: list[int]) -> np.ndarray:
    """Each pixel's position in `colours`: the nearest of those that really occur around it.

    Taking the nearest of all would draw, say, a grey line wherever black meets white.
    """
    import cv2

    codes, found = pd.factorize(values.ravel())
    codes = codes.reshape(values.shape)
    distances = np.linalg.norm(unpacked(found) - unpacked(np.array(colours))[:, None], axis=2).astype(
        np.float32
    )
    nearest = np.where(distances.min(axis=0) < 64, distances.argmin(axis=0), -1).astype(np.int8)[codes]
    best, choice = np.full(values.shape, np.inf, np.float32), np.zeros(values.shape, np.uint8)
    for position, distance in enumerate(distances):
        core = cv2.erode((nearest == position).view(np.uint8), np.ones((2, 2), np.uint8))
        around = cv2.dilate(core, np.ones((2 * REACH + 1,) * 2, np.uint8))
        cost = distance[codes] + np.float32(1000) * (around == 0)
        choice[cost < best] = position
        np.minimum(best, cost, out=best)
    return choice
