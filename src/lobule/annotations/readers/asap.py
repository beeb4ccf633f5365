"""ASAP XML."""

from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from lobule.annotations.geometry import polygon, rectangle, spline
from lobule.annotations.source import Source
from lobule.annotations.table import shape_table

FORMAT = "ASAP XML"
SUFFIXES = (".xml",)


def _dot(vertices: np.ndarray) -> Geometry:
    """A rectangle turned into a dot keeps its four corners."""
    return shapely.Point(vertices.mean(axis=0) if len(vertices) else ())


BUILDERS = {
    "polygon": polygon,
    "rectangle": rectangle,
    "spline": spline,
    "dot": _dot,
    "pointset": shapely.MultiPoint,
}


def recognises(source: Source) -> bool:
    """Whether ASAP wrote this XML file."""
    return source.xml.tag == "ASAP_Annotations"


def read(source: Source) -> pd.DataFrame:
    """Read polygons, rectangles, splines and points. A shape's group is its label, and its name is its id."""
    geometries, labels, ids = [], [], []
    for position, annotation in enumerate(source.xml.findall("Annotations/Annotation"), 1):
        name, kind = annotation.get("Name") or str(position), annotation.get("Type", "Polygon").lower()
        if kind not in BUILDERS:
            source.note(
                "left out rulers" if kind == "measurement" else f"left out shapes of type '{kind}'", name
            )
            continue
        coordinates = sorted(annotation.findall("Coordinates/Coordinate"), key=_order)
        vertices = source.vertices(((c.get("X"), c.get("Y")) for c in coordinates), f"annotation '{name}'")
        group = annotation.get("PartOfGroup", "None")
        geometries.append(BUILDERS[kind](vertices))
        labels.append(None if group == "None" else group)
        ids.append(annotation.get("Name"))
    return shape_table(geometries, labels, origin="drawn", ids=ids)


def _order(coordinate: Element) -> tuple[int, str]:
    digits = coordinate.get("Order", "")
    return len(digits), digits
