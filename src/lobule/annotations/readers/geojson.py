"""GeoJSON as QuPath 0.2 and later write it. Its origin is the corner of the scanned bounds."""

import ast
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.classes import UNLABELLED, label_of_class
from lobule.annotations.geometry import MALFORMED, line, moved, polygon, polygons_in_bulk, vertex_array
from lobule.annotations.json_stream import feature_batches
from lobule.annotations.provenance import STAMP_KEY, StampCheck
from lobule.annotations.source import Source
from lobule.annotations.table import ORIGINS, OWN_COLUMNS, shape_table

FORMAT = "GeoJSON"
SUFFIXES = (".geojson", ".json")
MOST_MEASUREMENTS = 2000
DETECTIONS = {"cell", "detection", "tile", "PathCellObject", "PathDetectionObject", "PathTileObject"}
CONTAINERS = {"root", "tmaCore", "tma_core", "PathRootObject", "TMACoreObject"}
LABEL_KEYS = ("classification", "label", "class", "name")
LONGEST_CLASS_TEXT = 2000
_TYPE_AS_ID = re.compile(r"(Path[A-Za-z]+|TMACore)Object")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Parsed JSON has no cycles, and searching it for them doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def read(source: Source) -> pd.DataFrame:
    """Read every feature with its class, id and measurements, and note whether predictions were corrected."""
    tables: list[pd.DataFrame] = []
    count, columns, stamps = 0, set(), StampCheck()
    for batch in feature_batches(source):
        try:
            tables.append(_table(batch, source, stamps))
        except MALFORMED:
            raise _first_fault(batch, count, source) from None
        count += len(batch)
        columns.update(tables[-1].columns)
        source.limit_shapes(count)
        _limit_measurements(len(columns.difference(OWN_COLUMNS)), source)
    source.corrected = stamps.corrected
    return pd.concat(tables, ignore_index=True)


def _first_fault(batch: list[Any], count: int, source: Source) -> Exception:
    """The error that names the first malformed object in a batch, which is found by bisection."""
    while len(batch) > 1:
        half = len(batch) // 2
        try:
            _table(batch[:half], source, StampCheck())
            batch, count = batch[half:], count + half
        except MALFORMED:
            batch = batch[:half]
    return source.error(
        f"object {count + 1} is not a GeoJSON feature or geometry with [x, y] numbers for coordinates. "
        "Correct it, or export the file again as GeoJSON."
    )


def _limit_measurements(count: int, source: Source) -> None:
    if count > MOST_MEASUREMENTS:
        raise source.error(
            f"over the limit of {MOST_MEASUREMENTS} kinds of measurement. Export without them."
        )


def _table(batch: list[Any], source: Source, stamps: StampCheck) -> pd.DataFrame:
    rows = []
    for feature, properties, kind in _objects(batch, source):
        metadata = _nested(properties.get("metadata"))
        own_id = metadata.get("lobule_id", feature.get("id"))
        origin = metadata.get("lobule_origin")
        if origin:
            source.frame = "stored"  # Lobule wrote it, and never applies an EXIF orientation.
        measurements = _nested(properties.get("measurements"))
        if isinstance(measurements, list):
            measurements = {entry["name"]: entry.get("value") for entry in measurements}
        rows.append(
            (
                feature["geometry"],
                feature.get("nucleusGeometry"),
                _label(properties),
                None if own_id is None or _TYPE_AS_ID.fullmatch(str(own_id)) else str(own_id),
                origin if origin in ORIGINS else "predicted" if kind in DETECTIONS else "drawn",
                properties.get("name"),
                measurements,
                metadata.get(STAMP_KEY),
            )
        )
    outlines, nuclei, labels, ids, origins, names, measured, stamped = (
        zip(*rows, strict=True) if rows else [()] * 8
    )
    geometries = _geometries(outlines)
    stamps.add(stamped, geometries, [label or UNLABELLED for label in labels])
    corner = source.slide.bounds[:2] if source.slide else (0, 0)
    table = shape_table(moved(geometries, corner), labels, origin=origins, ids=ids)
    if any(nuclei):
        table["nucleus"] = moved(_geometries(nuclei), corner)
    if any(names):
        table["name"] = pd.array(names, "str")
    if not any(measured):
        return table
    _limit_measurements(len(set().union(*measured)), source)
    numbers = pd.DataFrame(list(measured))
    for name in numbers.select_dtypes(exclude="number"):
        numbers[name] = pd.to_numeric(numbers[name], errors="coerce")
    numbers = numbers.astype(float).rename(columns={name: f"{name} (measured)" for name in OWN_COLUMNS})
    return pd.concat([table, numbers], axis=1)


def _objects(features: list[Any], source: Source) -> Iterator[tuple[dict[str, Any], dict[str, Any], Any]]:
    """(feature, properties, QuPath's object type) for each shape, nested ones included."""
    for feature in features:
        if "geometry" not in feature:
            if feature["type"] == "FeatureCollection":
                yield from _objects(feature["features"], source)
                continue
            feature = {"geometry": feature}
        properties, geometry = feature.get("properties") or {}, feature["geometry"]
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        if kind in CONTAINERS:
            source.note("left out QuPath's root object and microarray grid")
        elif geometry and geometry["type"] == "GeometryCollection":
            yield from _objects([feature | {"geometry": part} for part in geometry["geometries"]], source)
        else:
            yield feature, properties, kind
        if "childObjects" in properties:
            yield from _objects(properties["childObjects"], source)


def _label(properties: dict[str, Any]) -> str | None:
    for key in LABEL_KEYS:
        if (value := properties.get(key)) is not None and (label := _class_name(value)):
            return label_of_class(label)
    return None


def _class_name(value: Any) -> str:
    """From QuPath's class object, or from that object as text, which is how GeoPandas and GDAL save it again."""
    if isinstance(value, str) and value.startswith("{"):
        value = _parsed_class(value)
    if isinstance(value, dict):
        return str(value.get("name") or ": ".join(value.get("names") or ()))
    return str(value)


@lru_cache(256)
def _parsed_class(text: str) -> Any:
    """JSON, or a Python dict as `str` writes it. Other text in braces is a label like any other."""
    for parse in (orjson.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            parsed = parse(text[:LONGEST_CLASS_TEXT])
            if isinstance(parsed, dict) and parsed.keys() & {"name", "names"}:
                return parsed
    return text


def _nested(value: Any) -> Any:
    """Measurements or metadata, which GeoPandas and GDAL also save as JSON text."""
    return (orjson.loads(value) if value and isinstance(value, str) else value) or {}


def _geometries(outlines: tuple[Any, ...]) -> np.ndarray:
    geometries = np.full(len(outlines), None, object)
    plain = [row for row, outline in enumerate(outlines) if outline and outline["type"] == "Polygon"]
    with suppress(ValueError):  # heights and stray clicks take the slower way below
        geometries[plain] = polygons_in_bulk([outlines[row]["coordinates"] for row in plain])
    for row in np.flatnonzero(shapely.is_missing(geometries)):
        if outlines[row]:
            geometries[row] = _geometry(outlines[row]["type"], outlines[row]["coordinates"])
    return geometries


def _geometry(kind: str, coordinates: list[Any]) -> Geometry:
    if kind == "Point":
        return shapely.Point(vertex_array([coordinates]))
    if kind == "LineString":
        return line(vertex_array(coordinates))
    if kind == "Polygon":
        outline, *holes = map(vertex_array, coordinates or [[]])
        return polygon(outline, holes)
    if kind not in ("MultiPoint", "MultiLineString", "MultiPolygon"):
        raise ValueError(kind)
    parts = (_geometry(kind.removeprefix("Multi"), part) for part in coordinates)
    return getattr(shapely, kind)([part for part in parts if not part.is_empty])
