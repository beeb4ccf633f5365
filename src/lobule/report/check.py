"""The page of `lobule check`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from lobule.annotations import ClassMap, is_region
from lobule.cohort.cases import Case
from lobule.palette import colour_of
from lobule.report.glossary import counted
from lobule.report.page import picture_url, write_page

SIDE = 720
MOST_IDS, LONGEST_ID = 60, 9
SUBPIXEL_BITS = 4
OTHER_COLOUR = (0, 0, 0)


@dataclass(frozen=True)
class SlidePicture:
    """A slide's thumbnail with its shapes drawn in, and the places of the ids that the page lays over it."""

    url: str
    width: int
    height: int
    ids: list[tuple[float, float, str]]
    colours: dict[str, tuple[int, int, int]]


def draw_slide(case: Case, labels: list[str]) -> SlidePicture:
    """Outlines and points go into the pixels, since there may be a million. The largest objects get their ids."""
    picture, window = case.slide.thumbnail(SIDE, case.extent)
    ids, colours = [], {}
    if case.entry.annotations:
        shapes = case.annotations.shapes
        shapes = shapes[shapely.intersects(shapes["geometry"].to_numpy(), shapely.box(*window.corners))]
        geometries = shapely.transform(
            shapes["geometry"].to_numpy(), lambda xy: (xy - window[:2]) / window.downsample
        )
        for label in sorted(set(shapes["label"])):
            colours[label] = colour_of(labels.index(label)) if label in labels else OTHER_COLOUR
            _draw(picture, geometries[(shapes["label"] == label).to_numpy()], colours[label])
        named = np.flatnonzero(~shapes["label"].map(is_region).to_numpy(bool))
        # Shuffled first, so that among points, which have no size, those named are spread over the picture.
        named = np.random.default_rng(0).permutation(named)
        largest = named[np.argsort(-shapely.area(geometries[named]), kind="stable")[:MOST_IDS]]
        spots = shapely.get_coordinates(shapely.point_on_surface(geometries[largest])).round(1).tolist()
        ids = [(x, y, name) for (x, y), name in zip(spots, shapes["id"].iloc[largest], strict=True)]
    return SlidePicture(picture_url(picture), window.width, window.height, ids, colours)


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
    return f"This cohort of {size} has no errors, and {to_read}."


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
