"""LabelMe JSON, a file for each image. X-AnyLabeling writes the same layout."""

import base64
import io
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import shapely
from PIL import Image
from shapely import Geometry

from lobule.annotations.geometry import MALFORMED, ellipse, line, polygon, rectangle, repaired, vertex_array
from lobule.annotations.json_stream import json_object
from lobule.annotations.source import Source
from lobule.annotations.stitching import outline_pixels
from lobule.annotations.table import shape_table
from lobule.frame import Window

FORMAT = "LabelMe"
SUFFIXES = (".json",)
RESERVED_LABELS = {"_background_": "background", "__ignore__": "ignore"}


def _circle(vertices: np.ndarray) -> Geometry:
    centre, on_rim = vertices
    return ellipse(centre, np.full(2, np.linalg.norm(on_rim - centre)))


BUILDERS = {
    "polygon": polygon,
    "rectangle": rectangle,
    "oriented_rectangle": polygon,
    "rotation": polygon,
    "circle": _circle,
    "point": shapely.Point,
    "points": shapely.MultiPoint,
    "line": line,
    "linestrip": line,
}


def recognises(source: Source) -> bool:
    """Whether this JSON file has LabelMe's list of shapes."""
    return isinstance(json_object(source.path).get("shapes"), list)


def read(source: Source) -> pd.DataFrame:
    """Read every shape. Areas with the same label and group become one object."""
    content = json_object(source.path)
    source.limit_shapes(len(content["shapes"]))
    source.frame = "shown"  # LabelMe applies an image's EXIF orientation.
    width, height = content.get("imageWidth"), content.get("imageHeight")
    if isinstance(width, int) and isinstance(height, int) and min(width, height) > 0:
        source.canvas = width, height
    objects: dict[tuple[str, str], list[Geometry]] = defaultdict(list)
    for position, shape in enumerate(content["shapes"], 1):
        try:
            kind, label = (shape.get("shape_type") or "polygon").strip().lower(), shape.get("label")
            if kind != "mask" and kind not in BUILDERS:
                source.note(f"left out shapes of type '{kind}'", position)
                continue
            vertices = vertex_array(shape["points"])
            geometry = _mask_shape(shape["mask"], vertices[0]) if kind == "mask" else BUILDERS[kind](vertices)
        except (*MALFORMED, OSError, Image.DecompressionBombError) as problem:
            raise source.error(f"shape {position} is malformed ({problem}). Correct or redraw it.") from None
        # Areas with one label and one group are the pieces of a single object.
        grouped = shape.get("group_id") is not None and shapely.get_dimensions(geometry) == 2
        key = f"group {shape['group_id']}" if grouped else f"shape {position}"
        objects["" if label is None else str(label), key].append(geometry)
    geometries = [
        parts[0] if len(parts) == 1 else shapely.union_all(repaired(parts)) for parts in objects.values()
    ]
    return shape_table(
        geometries, [RESERVED_LABELS.get(label, label) for label, _ in objects], origin="drawn"
    )


def _mask_shape(encoded: Any, corner: np.ndarray) -> Geometry:
    """Outline a shape of the type `mask`: a PNG in base 64 that covers the shape's bounding box."""
    with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as picture:
        inside = np.asarray(picture.convert("L")) > 0
    window = Window(int(corner[0]), int(corner[1]), inside.shape[1], inside.shape[0])
    pieces, _ = outline_pixels(inside.astype(np.int32), window)
    return shapely.union_all(pieces)
