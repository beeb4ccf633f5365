"""Shapes as the text of GeoJSON features for QuPath, made a column at a time rather than a shape at a time."""

import colorsys
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from lobule.annotations.classes import UNLABELLED, qupath_class
from lobule.annotations.geometry import moved
from lobule.annotations.provenance import ACCEPTED, STAMP_KEY, stamp_ends, stamp_start
from lobule.annotations.table import OWN_COLUMNS, geometry_array

Text: TypeAlias = pa.Array | pa.ChunkedArray
"""A string for each shape. A null stands for a part that the shape lacks."""


def shape_texts(shapes: pd.DataFrame, offset: tuple[int, int]) -> tuple[Text, Text]:
    """The parts that need the geometries: their members of each feature, and the ends of the stamps."""
    geometries = moved(geometry_array(shapes["geometry"]), offset)
    members = _geometry_json(geometries)
    if "nucleus" in shapes:
        nuclei = _geometry_json(moved(geometry_array(shapes["nucleus"]), offset))
        members = _joined(members, _joined(',"nucleusGeometry":', nuclei).fill_null(""))
    return members, stamp_ends(geometries)


def feature_lines(
    shapes: pa.Table, geometries: Text, stamps: Text, editable: set[str], counts: dict[str, int] | None
) -> list[pa.Buffer]:
    """The features in a few pieces of text, each feature after a comma and a new line.

    Args:
        geometries, stamps: From `shape_texts`.
        editable: The labels whose predictions are written as annotations, rather than as detections.
        counts: The whole file's predictions per label, or None if a person has accepted them.
    """
    absent = pa.nulls(len(shapes), pa.string())
    ids, labels, origins = _quoted(shapes["id"]), shapes["label"], shapes["origin"]
    names = _quoted(shapes["name"]) if "name" in shapes.column_names else absent
    is_predicted = pc.equal(origins, "predicted")
    is_editable = pc.or_(pc.invert(is_predicted), pc.is_in(labels, pa.array(editable, labels.type)))
    kinds = pc.if_else(is_editable, "annotation", "detection")
    if "nucleus" in shapes.column_names:
        kinds = pc.if_else(shapes["nucleus"].is_valid(), "cell", kinds)
    is_bare = pc.and_(pc.and_(pc.equal(labels, UNLABELLED), names.is_null()), pc.equal(kinds, "annotation"))
    stamp = (
        _joined(_looked_up(labels, lambda label: stamp_start(label, counts)), stamps) if counts else ACCEPTED
    )
    lines = _joined(
        *(',\n{"type":"Feature","id":', ids, ',"geometry":', geometries),
        *(',"properties":{"objectType":"', kinds, '"'),
        _joined(',"name":', names).fill_null(""),
        pc.if_else(is_bare, "", _looked_up(labels, _classification)),
        _measurements(shapes),
        # QuPath replaces an id that isn't a UUID, but keeps metadata.
        *(',"metadata":{"lobule_id":', ids, ',"lobule_origin":', _looked_up(origins, _json)),
        pc.if_else(is_predicted, _joined(f',"{STAMP_KEY}":"', stamp, '"'), ""),
        "}}}",
    )
    return [part.buffers()[2][: pc.sum(pc.binary_length(part)).as_py()] for part in lines.chunks if len(part)]


def _geometry_json(geometries: np.ndarray) -> pa.Array:
    """Points and polygons of one ring are cut from one list of all their vertices, ten times as fast as by GEOS."""
    types = shapely.get_type_id(geometries)
    is_point = types == shapely.GeometryType.POINT
    is_ring = (types == shapely.GeometryType.POLYGON) & (shapely.get_num_interior_rings(geometries) == 0)
    is_plain = (is_point | is_ring) & ~shapely.is_empty(geometries)
    vertices = shapely.get_coordinates(geometries[is_plain])
    if (vertices == vertices.round()).all():
        vertices = vertices.astype(np.int64)
    text = np.frombuffer(orjson.dumps(vertices, option=orjson.OPT_SERIALIZE_NUMPY), np.uint8)
    # The text is [[x,y],[x,y],...]. Each shape's share ends at a bracket, and the character before it is dropped.
    ends = np.append(0, np.flatnonzero(text == ord("]")) + 1)
    ends = ends[np.append(0, np.cumsum(shapely.get_num_coordinates(geometries) * is_plain))].astype(np.int32)
    shares = pa.Array.from_buffers(
        pa.binary(), len(geometries), [None, pa.py_buffer(ends), pa.py_buffer(text)]
    )
    plain = _joined(
        pc.if_else(is_point, '{"type":"Point","coordinates":', '{"type":"Polygon","coordinates":[['),
        pc.binary_replace_slice(shares, 0, 1, b"").view(pa.string()),
        pc.if_else(is_point, "}", "]]}"),
    )
    others = pa.array(shapely.to_geojson(geometries[~is_plain]), pa.string())
    return pc.replace_with_mask(plain, ~is_plain, others) if len(others) else plain


def _measurements(shapes: pa.Table) -> Text | str:
    members = []
    for name, values in zip(shapes.column_names, shapes.columns, strict=True):
        if name not in OWN_COLUMNS and (
            pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        ):
            numbers = values.cast(pa.float64(), safe=False)
            member = _joined(f",{_json(name)}:", numbers.cast(pa.string()))
            members.append(pc.if_else(pc.is_finite(numbers), member, "").fill_null(""))
    if not members:
        return ""
    listed = pc.ascii_ltrim(_joined(*members), ",")
    return pc.if_else(pc.equal(listed, ""), "", _joined(',"measurements":{', listed, "}"))


def _classification(label: str) -> str:
    hue = zlib.crc32(label.encode()) % 360 / 360
    colour = [round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, 0.85)]
    return ',"classification":' + _json({"name": qupath_class(label), "color": colour})


def _joined(*parts: Text | str) -> Text:
    return pc.binary_join_element_wise(*parts, "")


def _looked_up(values: Text, text: Callable[[Any], str]) -> Text:
    """`text` of each value, worked out once for each that occurs."""
    distinct = pc.drop_null(pc.unique(values))
    return pa.array(map(text, distinct.to_pylist()), pa.string()).take(pc.index_in(values, distinct))


def _quoted(values: Text) -> Text:
    """Text as JSON. Most needs only its quotes."""
    values = values.cast(pa.string())
    needs_escapes = pc.any(pc.match_substring_regex(values, r'["\\\x00-\x1f]')).as_py()
    return _looked_up(values, _json) if needs_escapes else _joined('"', values, '"')


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()
