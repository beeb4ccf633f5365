"""The lesions on which grades differ most."""

import cv2
import numpy as np
import pandas as pd
from shapely import Geometry

from lobule.analyses.agreement.labels import label_indices
from lobule.annotations.scanline import PolygonPainter
from lobule.cohort.cases import Case
from lobule.cohort.inventory import Inventory
from lobule.frame import Box
from lobule.palette import colour_of
from lobule.report.document import Section

MOST_SHOWN, SIDE, MARGIN = 12, 512, 0.2


def disagreements(
    lesions: pd.DataFrame, readers: list[str], order: list[str], inventory: Inventory
) -> Section:
    """Ranked by the gap between the highest and lowest grade, then by how evenly the readers divide."""
    indices = lesions[readers].fillna("").apply(label_indices, labels=order).astype(float)
    ranked = lesions.assign(
        gap=indices.max(axis=1) - indices.min(axis=1), spread=indices.var(axis=1, ddof=0).round(9)
    )
    ranked = ranked[ranked["gap"] > 0].sort_values(["gap", "spread"], ascending=False, kind="stable")
    entries = {entry.slide_id: entry for entry in inventory.cohort.entries}
    pictures = []
    for _, lesion in ranked.head(MOST_SHOWN).iterrows():
        grades = ", ".join(f"{reader}: {grade}" for reader, grade in lesion[readers].dropna().items())
        picture = _outlined(inventory.case(entries[lesion["slide_id"]]), lesion["geometry"])
        pictures.append((f"{lesion['slide_id']}, lesion {lesion['object_id']}. {grades}", picture))
    text = (
        f"Grades differ on {len(ranked)} of {len(lesions)} lesions, and on {(ranked['gap'] > 1).sum()} by two "
        "or more. Each picture is scaled to its lesion."
    )
    table = ranked[["patient_id", "slide_id", "object_id", *readers, "area_um2"]].assign(
        gap=ranked["gap"].astype(int)
    )
    return Section("The worst disagreements", text, {"disagreements": table}, pictures=pictures)


def _outlined(case: Case, outline: Geometry) -> np.ndarray:
    box = Box.around(outline.bounds)
    side = round(max(box.width, box.height) * (1 + 2 * MARGIN))
    square = Box(box.x + (box.width - side) // 2, box.y + (box.height - side) // 2, side, side)
    picture, window = case.slide.thumbnail(SIDE, square)
    inside = (PolygonPainter(np.array([outline])).paint(window) > 0).view(np.uint8)
    picture[cv2.morphologyEx(inside, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0] = colour_of(0)
    return picture
