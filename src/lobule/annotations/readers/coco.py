"""COCO JSON: polygons, run-length masks and boxes, in one file for many images."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.geometry import MALFORMED, polygon, repaired, vertex_array
from lobule.annotations.json_stream import json_object
from lobule.annotations.source import Source, cached_until_changed, named_image
from lobule.annotations.stitching import outline_pixels
from lobule.annotations.table import shape_table
from lobule.errors import listed
from lobule.frame import Window
from lobule.slides.formats import MOST_PIXELS

FORMAT = "COCO"
SUFFIXES = (".json",)


class _Index(NamedTuple):
    images: list[dict[str, Any]]
    names: list[str]
    categories: dict[str, Any]
    annotations: dict[str, list[dict[str, Any]]]
    """Each image's annotations, keyed by its id as text: some tools write an id as both 7 and "7" in one file."""


def recognises(source: Source) -> bool:
    """Whether this JSON file has COCO's lists of images and annotations."""
    return json_object(source.path).keys() >= {"images", "annotations"}


def annotated_images(path: Path) -> list[str] | None:
    """The images that a COCO file lists, or None for a file of any other format."""
    return _index(path).names if path.suffix.lower() in SUFFIXES and recognises(Source(path)) else None


def read(source: Source) -> pd.DataFrame:
    """Read the annotations of the source's own image. Those with a score count as predicted."""
    index = _index(source.path)
    image = index.images[_position(index.names, source)]
    if all(isinstance(image.get(side), int | float) and image[side] >= 1 for side in ("width", "height")):
        source.canvas = int(image["width"]), int(image["height"])
    items = index.annotations.get(str(image["id"]), [])
    source.limit_shapes(len(items))
    geometries, labels, scores = [], [], []
    for number, item in enumerate(items, 1):
        where = f"annotation {item.get('id', number)} of {image['file_name']}"
        if (category := str(item.get("category_id"))) not in index.categories:
            raise source.error(
                f"{where} has the category {category}, which `categories` lacks. Add it there."
            )
        try:
            geometries.append(_geometry(item, source.canvas))
            scores.append(np.nan if item.get("score") is None else float(item["score"]))
        except MALFORMED as problem:
            raise source.error(
                f"{where} has a bad segmentation, bbox or score ({problem}). Correct it, or export the file again."
            ) from None
        labels.append(index.categories[category])
    scored = np.isfinite(scores)
    return shape_table(
        geometries,
        labels,
        origin=np.where(scored, "predicted", "drawn").tolist(),
        ids=[item.get("id") for item in items],
        **({"score": scores} if scored.any() else {}),
    )


@cached_until_changed
def _index(path: Path) -> _Index:
    source = Source(path)
    content = json_object(path)
    try:
        annotations = defaultdict(list)
        for item in content["annotations"]:
            annotations[str(item["image_id"])].append(item)
        images = list(content["images"])
        names, ids = [str(image["file_name"]) for image in images], {str(image["id"]) for image in images}
        categories = {str(category["id"]): category["name"] for category in content["categories"]}
    except MALFORMED as problem:
        raise source.error(
            f"not valid COCO ({problem!r}). It needs `images` with id and file_name, `categories` with id and name, "
            "and `annotations` with image_id. Export it again."
        ) from None
    if len(ids) < len(images):
        raise source.error("several images have one id, as after joining two files. Give each its own.")
    if strays := sorted(annotations.keys() - ids):
        raise source.error(
            f"it has annotations for image {listed(strays)}, which `images` lacks. Add it there."
        )
    return _Index(images, names, categories, annotations)


def _position(names: list[str], source: Source) -> int:
    if source.slide is None:
        if len(names) == 1:
            return 0
        raise source.error(f"this COCO file lists {len(names)} images. Say which is meant, with image=.")
    position = named_image(names, source.slide.path)
    if position is None:
        raise source.error(
            f"it doesn't list {source.slide.path.name} exactly once. Its images are {listed(names, 5) or 'none'}. "
            "Make the names agree, or leave this row's annotations blank if the image wasn't annotated."
        )
    return position


def _geometry(item: dict[str, Any], size: tuple[int, int] | None) -> Geometry:
    segmentation = item.get("segmentation")
    if segmentation and isinstance(segmentation, dict):
        height, width = segmentation["size"]
        if size and size != (width, height):
            raise ValueError(f"its mask is {width} × {height} pixels and its image {size[0]} × {size[1]}")
        return _run_length_shape(segmentation["counts"], height, width)
    if segmentation and any(segmentation):
        outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
        parts = [polygon(vertex_array(np.reshape(outline, (-1, 2)))) for outline in outlines]
        return parts[0] if len(parts) == 1 else shapely.union_all(repaired(parts))
    corner, sides = vertex_array(np.reshape(item["bbox"], (2, 2)))
    if (sides < 0).any():
        raise ValueError("a box is x, y, width and height")
    box = shapely.box(*corner, *(corner + sides))
    rotation = (item.get("attributes") or {}).get("rotation")  # CVAT's, in degrees clockwise
    return shapely.affinity.rotate(box, rotation) if rotation else box


def _run_length_shape(counts: str | list[int], height: int, width: int) -> Geometry:
    """Runs alternate between background and object, down each column in turn."""
    runs = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    if (runs < 0).any() or runs.sum() != height * width:
        raise ValueError("its run lengths don't add up to its size")
    ends, lengths = runs.cumsum()[1::2], runs[1::2]
    starts, ends = (ends - lengths)[lengths > 0], ends[lengths > 0]
    if not len(starts):
        return shapely.Polygon()
    # Only the object's bounding box is painted, so that a nucleus on a large image costs little.
    (first_column, first_row), (last_column, last_row) = divmod(starts, height), divmod(ends - 1, height)
    wraps = (first_column != last_column).any()
    top, bottom = (0, height) if wraps else (first_row.min(), last_row.max() + 1)
    box = Window(first_column[0], top, last_column[-1] + 1 - first_column[0], bottom - top)
    if box.width * box.height > MOST_PIXELS:
        raise ValueError(f"its mask spans over {MOST_PIXELS:,} pixels, which is the limit")
    changes = np.zeros(box.width * box.height + 1, np.int8)
    changes[(first_column - box.x) * box.height + first_row - top] += 1
    changes[(last_column - box.x) * box.height + last_row - top + 1] -= 1
    inside = changes[:-1].cumsum(dtype=np.int32).reshape(box.width, box.height).T
    pieces, _ = outline_pixels(inside, box)
    return pieces[0] if len(pieces) == 1 else shapely.union_all(pieces)


def _unpacked(text: str) -> list[int]:
    """COCO's compressed run lengths.

    Each character holds five bits of a signed number, lowest first, and a sixth bit that says whether more follow.
    From the fourth on, a number is the difference from the last run of the same colour.
    """
    runs: list[int] = []
    value = bits = 0
    for character in text.encode("ascii"):
        group = character - ord("0")
        value, bits = value | (group & 31) << bits, bits + 5
        if not 0 <= group < 64 or bits > 60:
            raise ValueError("its run lengths aren't in COCO's code")
        if group < 32:
            signed = value - (1 << bits) if group >= 16 else value
            runs.append(signed + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs
