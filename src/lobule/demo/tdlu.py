"""The six tissue classes in and round terminal duct lobular units."""

import numpy as np
import pandas as pd
import shapely

from lobule.demo.labels import reviewed, touching
from lobule.demo.stored import StoredSlide

CLASSES = {
    "tissue": "extralobular stroma",
    "lobule": "intralobular stroma",
    "acinus": "epithelium",
    "lumen": "lumen",
    "fat": "fat",
    "vessel": "vessel",
}
OF_NO_CLASS = ("duct", "invasive")
MARGIN_UM = 70.0


def in_boxes(slide: StoredSlide) -> pd.DataFrame:
    boxes = _boxes(slide)
    shapes = pd.concat([_classified(slide), slide.find(*OF_NO_CLASS).assign(label="Ignore*")])
    return reviewed(slide.id, boxes, touching(shapes, shapely.union_all(boxes)))


def everywhere(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], _classified(slide))


def _classified(slide: StoredSlide) -> pd.DataFrame:
    lesions, shapes = slide.find(*OF_NO_CLASS), slide.find(*CLASSES)
    shapes = shapes[~shapes["parent"].isin(lesions["id"])]
    outlines, is_tissue = np.array(shapes["geometry"]), (shapes["label"] == "tissue").to_numpy()
    outlines[is_tissue] = shapely.difference(outlines[is_tissue], shapely.union_all(lesions["geometry"]))
    return shapes.assign(label=shapes["label"].map(CLASSES), geometry=outlines)


def _boxes(slide: StoredSlide) -> list[shapely.Polygon]:
    """A box round each lobule. The one nearest to the lobe of fat is stretched to take some in."""
    subjects, fat = np.array(slide.find("lobule")["geometry"]), slide.find("fat")
    if not len(subjects):  # A small slide may have had no room for one, and must still say what was reviewed.
        return [slide.middle]
    lobe = shapely.union_all(fat.loc[fat["parent"].isin(slide.find("tissue")["id"]), "geometry"])
    if not lobe.is_empty:
        nearest = shapely.distance(subjects, lobe).argmin()
        subjects[nearest] = subjects[nearest].union(shapely.shortest_line(subjects[nearest], lobe))
    corners = shapely.bounds(subjects) + MARGIN_UM / slide.mpp * np.array([-1, -1, 1, 1])
    return [shapely.box(*box) for box in corners.round().clip(0, slide.side)]
