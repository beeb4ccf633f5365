"""Aperio ImageScope XML, and HALO's dialect of it."""

import re
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.geometry import ellipse, moved, polygon, rectangle, repaired
from lobule.annotations.source import Source
from lobule.annotations.table import geometry_array, shape_table

FORMAT = "ImageScope or HALO XML"
SUFFIXES = (".xml", ".annotations")
ALGORITHM_LAYER = "3"
# ImageScope numbers its kinds of region, and HALO names them.
RECTANGLES = ("1", "rectangle")
ELLIPSES = ("2", "ellipse")
POINTERS = ("3", "4", "arrow", "ruler")
PINS = ("5", "pin")


class _Shape(NamedTuple):
    geometry: Geometry
    label: str
    name: str | None
    own_id: str
    long_id: str


def recognises(source: Source) -> bool:
    """Whether ImageScope or HALO wrote this XML file."""
    return source.xml.tag == "Annotations" and source.xml.find("Annotation/Coordinates") is None


def read(source: Source) -> pd.DataFrame:
    """Read the drawn layers, with negative regions cut out as holes. A layer's name is its shapes' label."""
    rows = []
    for position, layer in enumerate(source.xml.findall("Annotation"), 1):
        number = layer.get("Id") or str(position)
        if layer.get("Type") == ALGORITHM_LAYER:
            source.note("left out layers of algorithm output", layer.get("Name") or number)
        else:
            rows += _layer(source, layer, number)
    geometries, labels, names, own_ids, long_ids = zip(*rows, strict=True) if rows else [()] * 5
    # ImageScope usually numbers regions afresh in each layer.
    names_of_regions = own_ids if all(own_ids) and len(set(own_ids)) == len(own_ids) else long_ids
    ids = [name if own else "" for name, own in zip(names_of_regions, own_ids, strict=True)]
    placed = _on_slide(geometry_array(geometries), source)
    return shape_table(placed, labels, origin="drawn", ids=ids, name=pd.array(names, "str"))


def _on_slide(geometries: np.ndarray, source: Source) -> np.ndarray:
    """From the frame in which the tool showed the slide to level-0 pixels."""
    slide = source.slide
    if slide is None or not len(geometries):
        return geometries
    if source.xml.find("Annotation/Regions/Region/Vertices/V") is not None:
        return moved(geometries, slide.bounds[:2])  # HALO shows only the scanned bounds.
    if slide.properties.get("openslide.vendor") != "leica":
        return geometries
    if "openslide.region[1].x" in slide.properties:
        raise source.error(
            f"{slide.path.name} holds several scanned regions, which ImageScope shows one at a time, and this file "
            "doesn't say which it was drawn on. Place the shapes in QuPath, and export them as GeoJSON."
        )
    # ImageScope shows a Leica SCN slide's scanned region, turned a quarter clockwise.
    left, _, _, bottom = slide.bounds.corners
    turned = shapely.transform(geometries, lambda xy: xy[:, ::-1] * (1, -1) + (left, bottom))
    scanned = shapely.box(*slide.bounds.corners)
    if shapely.intersects(scanned, turned).sum() < shapely.intersects(scanned, geometries).sum():
        raise source.error(
            f"ImageScope shows {slide.path.name} turned by 90 degrees, but these shapes fit it better unturned. "
            "If another tool wrote them, convert them to GeoJSON that QuPath shows in the right place."
        )
    source.note("turned its shapes by 90 degrees, as ImageScope shows a Leica SCN slide; look at the overlay")
    return turned


def _layer(source: Source, layer: Element, number: str) -> list[_Shape]:
    drawn, negatives = [], []
    layer_name, layer_description = layer.get("Name", "").strip(), _description(layer)
    for position, region in enumerate(layer.findall("Regions/Region"), 1):
        long_id = f"{number}.{region.get('Id') or position}"
        kind = region.get("Type", "0").lower()
        if kind in POINTERS:
            source.note("left out rulers and arrows", long_id)
            continue
        pairs = ((vertex.get("X"), vertex.get("Y")) for vertex in region.findall("Vertices/*"))
        vertices = source.vertices(pairs, f"region {long_id}")
        if _is_open_line(region, vertices):
            source.note("left out open lines, which enclose no area", long_id)
            continue
        geometry = _geometry(kind, vertices)
        if region.get("NegativeROA", "0").lower() in ("1", "true"):
            negatives.append((long_id, geometry))
            continue
        text = region.get("Text", "").strip() or _description(region)
        named = layer_name and not re.fullmatch(r"Layer \d+", layer_name)
        label = layer_name if named else layer_description or text or layer_name or f"layer {number}"
        drawn.append(_Shape(geometry, label, text or None, region.get("Id", ""), long_id))
    return _with_holes(source, drawn, negatives) if negatives else drawn


def _is_open_line(region: Element, vertices: np.ndarray) -> bool:
    """HALO gives a pen stroke end caps when it was left open."""
    capped = region.get("HasEndcaps", "0").lower() in ("1", "true")
    stroke = region.get("Type", "").lower() == "polygon" and len(vertices) > 1
    return capped and stroke and bool((vertices[0] != vertices[-1]).any())


def _description(element: Element) -> str:
    """The text in a layer's or region's attribute table: its value, or a name other than 'Description'."""
    attribute = element.find("Attributes/Attribute")
    if attribute is None:
        return ""
    text = attribute.get("Value", "").strip() or attribute.get("Name", "").strip()
    return "" if text == "Description" else text


def _geometry(kind: str, vertices: np.ndarray) -> Geometry:
    if kind in ELLIPSES and len(vertices) == 2:
        return ellipse(vertices.mean(axis=0), np.ptp(vertices, axis=0) / 2)
    if kind in RECTANGLES:
        return rectangle(vertices)
    if kind in PINS and len(vertices):
        return shapely.Point(vertices[0]) if len(vertices) == 1 else shapely.MultiPoint(vertices)
    return polygon(vertices)


def _with_holes(source: Source, drawn: list[_Shape], negatives: list[tuple[str, Geometry]]) -> list[_Shape]:
    """Cut negative regions out of their layer's areas, but not out of islands drawn inside them."""
    holes = repaired(geometry_array(geometry for _, geometry in negatives))
    valid = repaired(geometry_array(shape.geometry for shape in drawn))
    rows, cutters = shapely.STRtree(holes).query(valid, predicate="intersects")
    cuts = (shapely.area(valid[rows]) > 0) & ~shapely.covers(holes[cutters], valid[rows])
    for row, group in pd.Series(holes[cutters[cuts]]).groupby(rows[cuts]):
        if not drawn[row].geometry.is_valid:
            source.note("repaired self-crossing outlines", drawn[row].long_id)
        drawn[row] = drawn[row]._replace(geometry=valid[row] - shapely.union_all(group))
    for idle in np.setdiff1d(np.arange(len(holes)), cutters[cuts]):
        source.note("left out negative regions that cut nothing in their own layer", negatives[idle][0])
    return drawn
