"""The page of `lobule check`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import ClassMap, is_region
from lobule.cohort.cases import Case
from lobule.frame import Box, Window
from lobule.palette import colour_of
from lobule.report.glossary import counted
from lobule.report.page import picture_url, write_page

SIDE = 720
MOST_IDS, LONGEST_ID = 60, 9
SUBPIXEL_BITS = 4
OTHER_COLOUR = (0, 0, 0)
# A close-up spans its object this many times over, and at least CLOSEST_SIDE of the slide's own pixels.
CLOSE_UPS, CLOSE_UP_SIDE, CLOSE_UP_MARGIN, CLOSEST_SIDE = 3, 256, 1.4, 128

Colours = dict[str, tuple[int, int, int]]


@dataclass(frozen=True)
class SlidePicture:
    """A slide's thumbnail with its shapes drawn in, and the places of the ids that the page lays over it."""

    url: str
    width: int
    height: int
    ids: list[tuple[float, float, str]]
    colours: Colours
    close_ups: list[tuple[str, str]]
    """The label of the object in the middle of each, and its URL."""


def draw_slide(case: Case, labels: list[str]) -> SlidePicture:
    """Outlines and points go into the pixels, since there may be a million. The largest objects get their ids."""
    picture, window = case.slide.thumbnail(SIDE, case.extent)
    if not case.entry.annotations:
        return SlidePicture(picture_url(picture), window.width, window.height, [], {}, [])
    # Shuffled, so that among points, which have no size, those that are named or shown closely are spread out.
    shapes = _within(case.annotations.shapes, window).sample(frac=1, random_state=0)
    colours = {
        label: colour_of(labels.index(label)) if label in labels else OTHER_COLOUR
        for label in sorted(set(shapes["label"]))
    }
    objects = shapes[~shapes["label"].map(is_region).to_numpy(bool)]
    largest = objects.iloc[
        np.argsort(-shapely.area(objects["geometry"].to_numpy()), kind="stable")[:MOST_IDS]
    ]
    spots = shapely.get_coordinates(shapely.point_on_surface(_in_picture(largest, window))).round(1).tolist()
    ids = [(x, y, name) for (x, y), name in zip(spots, largest["id"], strict=True)]
    close_ups = [
        (label, _drawn_url(case.slide.read_window(close), close, _within(shapes, close), colours))
        for label, close in _close_ups(objects, case.extent)
    ]
    url = _drawn_url(picture, window, shapes, colours)
    return SlidePicture(url, window.width, window.height, ids, colours, close_ups)


def _close_ups(objects: pd.DataFrame, extent: Box) -> list[tuple[str, Window]]:
    """Windows round a few objects, of each label in turn. In a thumbnail, cells that are all misplaced look fine."""
    bounds = shapely.bounds(objects["geometry"].to_numpy())
    sides = np.maximum(CLOSE_UP_MARGIN * (bounds[:, 2:] - bounds[:, :2]).max(axis=1), CLOSEST_SIDE)
    turn = objects.groupby("label").cumcount().to_numpy()
    is_closer = sides < max(extent.width, extent.height) / 2
    windows = []
    for row in [row for row in np.argsort(turn, kind="stable") if is_closer[row]][:CLOSE_UPS]:
        side, centre = sides[row], (bounds[row, :2] + bounds[row, 2:]) / 2
        x, y = np.maximum(np.minimum(centre + side / 2, extent.corners[2:]) - side, extent.corners[:2])
        windows.append(
            (objects["label"].iloc[row], Window(x, y, CLOSE_UP_SIDE, CLOSE_UP_SIDE, side / CLOSE_UP_SIDE))
        )
    return windows


def _within(shapes: pd.DataFrame, window: Window) -> pd.DataFrame:
    return shapes[shapely.intersects(shapes["geometry"].to_numpy(), shapely.box(*window.corners))]


def _in_picture(shapes: pd.DataFrame, window: Window) -> np.ndarray:
    return shapely.transform(shapes["geometry"].to_numpy(), lambda xy: (xy - window[:2]) / window.downsample)


def _drawn_url(picture: np.ndarray, window: Window, shapes: pd.DataFrame, colours: Colours) -> str:
    for label, own in shapes.groupby("label"):
        _draw(picture, _in_picture(own, window), colours[str(label)])
    return picture_url(picture)


def _draw(picture: np.ndarray, geometries: np.ndarray, colour: tuple[int, ...]) -> None:
    parts = shapely.get_parts(geometries)
    lines = np.concatenate([shapely.get_rings(parts), parts[shapely.get_dimensions(parts) < 2]])
    coordinates, owner = shapely.get_coordinates(lines, return_index=True)
    fixed = np.round((coordinates - 0.5).clip(-1e6, 1e6) * 2**SUBPIXEL_BITS).astype(np.int32)
    paths = np.split(fixed, np.flatnonzero(np.diff(owner)) + 1)
    dots = [path.repeat(2, axis=0) for path in paths if len(path) == 1]
    cv2.polylines(
        picture, paths, False, colour, 2 if len(paths) <= MOST_IDS else 1, cv2.LINE_AA, SUBPIXEL_BITS
    )
    cv2.polylines(picture, dots, False, colour, 5, cv2.LINE_AA, SUBPIXEL_BITS)


def check_finding(findings: dict[str, Any]) -> str:
    """Whether the cohort can be used, in one sentence."""
    errors, warnings = findings["errors"], len(findings["problems"]) - findings["errors"]
    size = (
        f"{counted(findings['patients'], 'patient')} and {counted(len(findings['slides']), 'readable image')}"
    )
    to_read = f"{counted(warnings, 'warning')} to read" if warnings else "no warnings"
    if errors:
        return f"This cohort of {size} can't be used yet: it has {counted(errors, 'error')} to mend, and {to_read}."
    return f"This cohort of {size} has no errors and {to_read}."


def write_check_report(
    path: Path, findings: dict[str, Any], class_map: ClassMap, pictures: Mapping[str, SlidePicture]
) -> None:
    """Write the page that shows a cohort's problems, counts and pictures."""
    write_page(
        path,
        "check.html",
        title="Cohort check",
        finding=check_finding(findings),
        class_map=class_map,
        pictures=pictures,
        longest_id=LONGEST_ID,
        **findings,
    )
