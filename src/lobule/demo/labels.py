"""What each study's annotator would hand over, derived from a slide's truth."""

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table
from lobule.demo.stored import StoredSlide
from lobule.demo.truth import STEPS_PER_PIXEL, cell_shapes, dots

CK5_MISSING_SHARE = 0.04
CK5_RIPPLE_UM = 2.5
CK5_SHRINKAGE_UM = (0.0, 5.0)
COMPARTMENTS = {
    **dict.fromkeys(("duct", "nest", "acinus"), "epithelium"),
    **dict.fromkeys(("necrosis", "blood", "lumen", "fat"), "other"),
    "tissue": "stroma",
}


def reviewed(slide_id: str, regions: list[shapely.Polygon], *tables: pd.DataFrame) -> pd.DataFrame:
    """Shapes without the truth's own columns, after the regions in which they are complete."""
    shapes = pd.concat([table[["id", "label", "geometry"]] for table in tables])
    return shape_table(
        [*regions, *shapes["geometry"]],
        ["ROI"] * len(regions) + shapes["label"].tolist(),
        origin="drawn",
        ids=[*(f"{slide_id}-roi-{number + 1}" for number in range(len(regions))), *shapes["id"]],
    )


def touching(shapes: pd.DataFrame, region: shapely.Geometry) -> pd.DataFrame:
    return shapes[shapely.intersects(region, shapes["geometry"].to_numpy())]


def cells(slide: StoredSlide) -> pd.DataFrame:
    return cell_shapes(slide.id, slide.nuclei, slide.side)


def truth(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], slide.find("tissue", "duct", "invasive"), dots(slide.nuclei))


def truth_nuclei(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], slide.find("duct"), slide.nuclei.assign(label="nucleus"))


def nuclei(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.middle], touching(slide.nuclei, slide.middle).assign(label="nucleus"))


def lobules(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], slide.find("lobule"))


def grades(slide: StoredSlide) -> pd.DataFrame:
    ducts = slide.find("duct")
    return reviewed(slide.id, [slide.whole], ducts.assign(label=ducts["grade"].astype(int).astype(str)))


def compartments(slide: StoredSlide) -> pd.DataFrame:
    """Each shape has holes for those within it, so that a tile cut from inside it is of its class."""
    shapes = slide.find(*COMPARTMENTS)
    outlines = shapes["geometry"].to_numpy()
    tree, areas = shapely.STRtree(outlines), shapely.area(outlines)
    solid = []
    for outline in outlines:
        met = tree.query(outline, "intersects")
        solid.append(outline.difference(shapely.union_all(outlines[met[areas[met] < outline.area]])))
    shapes = shapes.assign(label=shapes["label"].map(COMPARTMENTS), geometry=np.array(solid))
    return reviewed(slide.id, [slide.whole], shapes)


def ck5(slide: StoredSlide) -> pd.DataFrame:
    """Ducts a few sections deeper: rippled, a little smaller, and now and then gone."""
    rng, ducts = slide.rng("ck5"), slide.find("duct")
    ducts = ducts[rng.random(len(ducts)) >= CK5_MISSING_SHARE]
    phase = rng.uniform(0, 7, 2)
    rippled = shapely.transform(
        ducts["geometry"].to_numpy(),
        lambda xy: xy + CK5_RIPPLE_UM / slide.mpp * np.sin(xy[:, ::-1] * slide.mpp / 15 + phase),
    )
    shrunk = shapely.buffer(rippled, -rng.uniform(*CK5_SHRINKAGE_UM, len(ducts)) / slide.mpp)
    outlines = shapely.set_precision(shrunk, 1 / STEPS_PER_PIXEL)
    return reviewed(slide.id, [slide.whole], ducts.assign(geometry=outlines))
