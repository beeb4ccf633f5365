"""A picture of a slide's predicted shapes: all of it, and beside that a detail if it is too large to show cells."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely
from PIL import Image, ImageDraw, ImageFont

from lobule.annotations.spool import ShapeSpool
from lobule.cohort.cases import Case
from lobule.files import written_aside
from lobule.frame import Box, Window
from lobule.inference.predictor import Predictor
from lobule.palette import colour_of

SIDE, GAP, LEGEND_HEIGHT, LETTER_SIZE = 1024, 8, 22, 14
FRACTION_BITS = 3


def write_overlay(
    path: Path, case: Case, shapes: ShapeSpool | None, links: Sequence[Predictor], label: str | None
) -> None:
    counts = shapes.counts if shapes else {}
    known = [name for link in links for name in link.plan.class_map.names if name in counts]
    colours = {name: colour_of(n) for n, name in enumerate(dict.fromkeys([*known, *counts]))}
    panels = [case.slide.thumbnail(SIDE, case.extent)]
    finest = min(link.plan.scale.downsample(case.slide) for link in links)
    if shapes and counts and panels[0][1].downsample > 1.5 * finest:
        panels.append(case.slide.thumbnail(SIDE, _detail(case, shapes, round(SIDE * finest))))
        corners = (np.reshape(panels[1][1].corners, (2, 2)) - case.extent[:2]) / panels[0][1].downsample
        cv2.rectangle(panels[0][0], *corners.astype(int).tolist(), (0, 0, 0), 2)  # type: ignore[call-overload]
    for batch in shapes.frames() if shapes else ():
        for picture, window in panels:
            _draw(picture, window, batch, colours, 3 if window.downsample < 3 * finest else 0)

    legend = [(f"{name}: {counts[name]:,}", colour) for name, colour in colours.items()]
    legend += [(label, (255, 255, 255))] if label else []
    width = sum(picture.shape[1] + GAP for picture, _ in panels) - GAP
    page = Image.new("RGB", (width, max(len(picture) for picture, _ in panels) + LEGEND_HEIGHT))
    for number, (picture, _) in enumerate(panels):
        page.paste(Image.fromarray(picture), (number * (panels[0][0].shape[1] + GAP), LEGEND_HEIGHT))
    pen, left = ImageDraw.Draw(page), 4.0
    for text, colour in legend:
        pen.text((left, 3), text, colour, _font())
        left += pen.textlength(" ".join(text.split()), _font()) + 2 * GAP
    with written_aside(path) as aside:
        page.save(aside, quality=88, subsampling=0)


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(LETTER_SIZE)


def _detail(case: Case, shapes: ShapeSpool, side: int) -> Box:
    """Round the middle shape of the largest batch."""
    outlines = max(shapes.tables(), key=len)["geometry"]
    middle = shapely.from_wkb(outlines[len(outlines) // 2].as_py()).point_on_surface().coords[0]
    first = case.extent[:2]
    corner = np.clip(
        np.subtract(middle, side // 2), first, np.maximum(first, np.subtract(case.extent.corners[2:], side))
    )
    return Box(int(corner[0]), int(corner[1]), side, side).within(case.extent)


def _draw(
    picture: np.ndarray, window: Window, shapes: pd.DataFrame, colours: dict[str, tuple], radius: int
) -> None:
    left, top, right, bottom = shapely.bounds(shapes["geometry"].to_numpy()).T
    x0, y0, x1, y1 = window.corners
    # A shape smaller than a pixel or two is drawn as a dot, which for a million of them is far quicker.
    dot = np.maximum(right - left, bottom - top) < 2 * window.downsample
    visible = (right >= x0) & (left < x1) & (bottom >= y0) & (top < y1)
    for label in shapes["label"][visible].unique():
        own, colour = visible & (shapes["label"] == label).to_numpy(), colours[label]
        spots = (
            ((np.column_stack([left, top])[own & dot] - window[:2]) / window.downsample)
            .astype(int)
            .clip(min=0)
        )
        picture[spots[:, 1], spots[:, 0]] = colour
        for spot in spots.tolist() if radius else ():
            cv2.circle(picture, spot, radius, colour, cv2.FILLED, cv2.LINE_AA)
        rings = shapely.get_rings(shapely.get_parts(shapes["geometry"].to_numpy()[own & ~dot]))
        if len(rings):
            xy = ((shapely.get_coordinates(rings) - window[:2]) / window.downsample - 0.5) * 2**FRACTION_BITS
            lines = np.split(xy.astype(np.int32), shapely.get_num_coordinates(rings).cumsum()[:-1])
            cv2.polylines(
                picture, lines, False, colour, 1 if len(rings) > 200 else 2, cv2.LINE_AA, FRACTION_BITS
            )
