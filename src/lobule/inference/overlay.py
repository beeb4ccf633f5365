"""A picture of a slide with its predicted shapes."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import shapely
import simplejpeg
from PIL import Image, ImageDraw, ImageFont

from lobule.annotations.writing import BOUNDS, ShapeSpool
from lobule.cohort.cases import Case
from lobule.frame import Box, Window
from lobule.inference.predictor import Predictor
from lobule.palette import colour_of

Colour = tuple[int, int, int]

# In the overlay's pixels. A shape smaller than the last is a dot, which for a million of them is far quicker.
SIDE, GAP, LEGEND_HEIGHT, LETTER_SIZE, SMALLEST_OUTLINE = 1024, 8, 22, 14, 6
# OpenCV draws between pixels when coordinates are shifted by some bits.
FRACTION_BITS = 3


def write_overlay(
    path: Path, case: Case, shapes: ShapeSpool | None, stages: Sequence[Predictor], label: str | None
) -> None:
    """Draw the predicted shapes on the whole slide, and beside it on a detail if cells would be too small to see."""
    counts = shapes.counts if shapes else {}
    # Sorted, so that the classes have the colours that the viewer gives them.
    known = sorted(name for stage in stages for name in stage.plan.class_map.names if name in counts)
    colours = {name: colour_of(n) for n, name in enumerate(dict.fromkeys([*known, *counts]))}
    panels = [case.slide.thumbnail(SIDE, case.extent)]
    finest = min(stage.plan.scale.downsample(case.slide) for stage in stages)
    if shapes and counts and panels[0][1].downsample > 1.5 * finest:
        panels.append(case.slide.thumbnail(SIDE, _detail(case, shapes, round(SIDE * finest))))
        corners = (np.reshape(panels[1][1].corners, (2, 2)) - case.extent[:2]) / panels[0][1].downsample
    for batch in shapes.tables(["label", "geometry", *BOUNDS]) if shapes else ():
        for picture, window in panels:
            _draw(picture, window, batch, colours, 3 if window.downsample < 3 * finest else 0)
    if len(panels) > 1:
        cv2.rectangle(panels[0][0], *corners.astype(int).tolist(), (0, 0, 0), 2)  # type: ignore[call-overload]

    legend = [(f"{name}: {counts[name]:,}", colour) for name, colour in colours.items()]
    legend += [(label, (255, 255, 255))] if label else []
    width = sum(picture.shape[1] + GAP for picture, _ in panels) - GAP
    page = np.zeros((max(len(picture) for picture, _ in panels) + LEGEND_HEIGHT, width, 3), np.uint8)
    page[:LEGEND_HEIGHT] = _legend(tuple(legend), width)
    for number, (picture, window) in enumerate(panels):
        left = number * (panels[0][1].width + GAP)
        page[LEGEND_HEIGHT : LEGEND_HEIGHT + window.height, left : left + window.width] = picture
    path.write_bytes(simplejpeg.encode_jpeg(page, quality=88, colorsubsampling="444"))


@lru_cache(64)
def _legend(entries: tuple[tuple[str, Colour], ...], width: int) -> np.ndarray:
    """Thousands of classified tiles have the same few."""
    strip = Image.new("RGB", (width, LEGEND_HEIGHT))
    pen, left = ImageDraw.Draw(strip), 4.0
    for text, colour in entries:
        pen.text((left, 3), text, colour, _font())
        left += pen.textlength(" ".join(text.split()), _font()) + 2 * GAP
    return np.asarray(strip)


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(LETTER_SIZE)


def _detail(case: Case, shapes: ShapeSpool, side: int) -> Box:
    """Round the middle shape."""
    middle = shapely.from_wkb(shapes.middle_geometry()).point_on_surface().coords[0]
    first = case.extent[:2]
    corner = np.clip(
        np.subtract(middle, side // 2), first, np.maximum(first, np.subtract(case.extent.corners[2:], side))
    )
    return Box(int(corner[0]), int(corner[1]), side, side).within(case.extent)


def _draw(
    picture: np.ndarray, window: Window, shapes: pa.Table, colours: dict[str, Colour], radius: int
) -> None:
    left, top, right, bottom = (shapes[name].to_numpy() for name in BOUNDS)
    x0, y0, x1, y1 = window.corners
    visible = (right >= x0) & (left < x1) & (bottom >= y0) & (top < y1)
    if not visible.any():
        return
    size = np.maximum(right - left, bottom - top) / window.downsample
    is_dot = size < (2 if radius else SMALLEST_OUTLINE)
    labels = shapes["label"].combine_chunks().dictionary_encode()
    for index, label in enumerate(labels.dictionary.to_pylist()):
        own, colour = visible & (labels.indices.to_numpy() == index), colours[label]
        spots = np.column_stack([left[own & is_dot] - x0, top[own & is_dot] - y0]) / window.downsample
        spots = spots.astype(int).clip(min=0)
        picture[spots[:, 1], spots[:, 0]] = colour
        for spot in spots.tolist() if radius else ():
            cv2.circle(picture, spot, radius, colour, cv2.FILLED, cv2.LINE_AA)
        if (outlined := own & ~is_dot).any():
            outlines = shapely.from_wkb(shapes["geometry"].filter(outlined).to_numpy())
            rings = shapely.get_rings(shapely.get_parts(outlines))
            xy = ((shapely.get_coordinates(rings) - window[:2]) / window.downsample - 0.5) * 2**FRACTION_BITS
            lines = np.split(xy.astype(np.int32), shapely.get_num_coordinates(rings).cumsum()[:-1])
            thickness = 1 if len(rings) > 200 else 2
            cv2.polylines(picture, lines, False, colour, thickness, cv2.LINE_AA, FRACTION_BITS)
