"""Hamamatsu NDP.view annotations: nanometres from the centre of the glass slide."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.geometry import ellipse, line, polygon
from lobule.annotations.source import Source
from lobule.annotations.table import shape_table

FORMAT = "NDPA"
SUFFIXES = (".ndpa",)
OFFSETS = ("hamamatsu.XOffsetFromSlideCentre", "hamamatsu.YOffsetFromSlideCentre")


def recognises(source: Source) -> bool:
    """Whether NDP.view wrote this XML file."""
    return source.xml.tag == "annotations"


def read(source: Source) -> pd.DataFrame:
    """Read freehand outlines, circles and pins, labelled by their titles. It needs the original .ndpi slide."""
    pixel_nm, origin = _frame(source)

    def pixels(elements: Iterable[Element], where: str) -> np.ndarray:
        pairs = ((element.findtext("x"), element.findtext("y")) for element in elements)
        return source.vertices(pairs, where) / pixel_nm + origin

    geometries, labels = [], []
    for position, state in enumerate(source.xml.findall("ndpviewstate"), 1):
        name, shape = state.get("id") or str(position), state.find("annotation")
        where, kind = f"annotation {name}", "saved view" if shape is None else shape.get("type")
        if state.findtext("coordformat", "nanometers").strip() != "nanometers":
            raise source.error(f"{where} isn't in nanometres. Save the file again with NDP.view2.")
        if shape is None or kind not in ("freehand", "circle", "pin"):
            source.note(
                "left out rulers" if kind == "linearmeasure" else f"left out items of type '{kind}'", name
            )
            continue
        if kind == "freehand":
            closed = shape.findtext("closed", "1").strip() != "0"
            geometries.append((polygon if closed else line)(pixels(shape.findall("pointlist/point"), where)))
        elif kind == "circle":
            radii = source.vertices([(shape.findtext("radius"),) * 2], where)[0] / pixel_nm
            geometries.append(ellipse(pixels([shape], where)[0], radii))
        else:
            geometries.append(shapely.Point(pixels([shape], where)[0]))
        labels.append(state.findtext("title"))
    # The file's own ids merely count its items, so they are no use once one is deleted.
    return shape_table(geometries, labels, origin="drawn")


def _frame(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The pixel's size in nanometres, and the pixel at which the centre of the glass lies."""
    slide = source.slide
    if slide is None or any(key not in slide.properties for key in OFFSETS):
        raise source.error(
            "NDPA positions are nanometres from the centre of the glass, and only the original .ndpi slide "
            "says where that is. Give that slide as the image."
        )
    # NDP.view placed the shapes by the scanner's own pixel size, whatever the manifest says.
    sizes = [slide.properties.get(f"openslide.mpp-{axis}") or slide.require_mpp() for axis in "xy"]
    pixel_nm = 1000 * np.array(sizes, float)
    image_centre_nm = np.array([slide.properties[key] for key in OFFSETS], float)
    return pixel_nm, np.array([slide.width, slide.height]) / 2 - image_centre_nm / pixel_nm
