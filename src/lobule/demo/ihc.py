"""Serial sections stained with DAB for one kind of lymphocyte each, over a haematoxylin counterstain."""

from collections.abc import Iterator

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import write_shapes
from lobule.demo.cohort import manifest_row
from lobule.demo.fields import fill, noise
from lobule.demo.labels import reviewed
from lobule.demo.stains import COUNTERSTAINED, STAINS, scan, unmix
from lobule.demo.stored import StoredSlide
from lobule.demo.truth import dots
from lobule.slides import open_slide, write_pyramid

MARKERS = {"cd4": "membrane", "cd8": "membrane", "foxp3": "nucleus"}
MEMBRANE_UM = 1.0


def sections(slide: StoredSlide, *, whole: bool) -> Iterator[dict[str, str]]:
    """Only a patient's first slide has them. They are labelled in the middle, or over the whole slide."""
    if slide.number > 1:
        return
    ending = "truth.parquet" if whole else "cells.parquet"
    rows = {marker: manifest_row(slide.patient, f"{slide.id}-{marker}", ending) for marker in MARKERS}
    if unstained := [marker for marker in MARKERS if not (slide.folder / rows[marker]["image"]).exists()]:
        with_eosin = open_slide(slide.image).read(0, 0, slide.side, slide.side)
        dyes = unmix(with_eosin, STAINS[slide.patient.site])
        for marker in unstained:
            write_pyramid(slide.folder / rows[marker]["image"], _stained(slide, marker, *dyes), slide.mpp)
    cells = dots(slide.nuclei)
    for marker, row in rows.items():
        if not (path := slide.folder / row["annotations"]).exists():
            named = cells.assign(label=cells["label"].mask(cells["ihc"] == marker, "positive"))
            write_shapes(path, _shapes(slide, named, whole))
        yield row | {"stain": marker, "section_of": slide.id}


def _shapes(slide: StoredSlide, cells: pd.DataFrame, whole: bool) -> pd.DataFrame:
    if whole:
        return reviewed(slide.id, [slide.whole], slide.find("tissue", "duct", "invasive"), cells)
    return reviewed(slide.id, [slide.middle], cells[shapely.contains(slide.middle, cells["geometry"])])


def _stained(slide: StoredSlide, marker: str, haematoxylin: np.ndarray, eosin: np.ndarray) -> np.ndarray:
    rng = slide.rng(marker)
    positive = slide.nuclei.loc[slide.nuclei["ihc"] == marker, "geometry"].to_numpy()
    positive = shapely.transform(positive, lambda pixels: pixels * slide.mpp)
    strengths = (130 * rng.lognormal(0, 0.22, len(positive))).clip(70, 220).astype(int).tolist()
    percent = np.zeros((slide.side, slide.side), np.uint8)
    if MARKERS[marker] == "membrane":
        for body, strength in zip(shapely.buffer(positive, MEMBRANE_UM, quad_segs=2), strengths, strict=True):
            fill(percent, body, strength, slide.mpp)
        positive, strengths = shapely.buffer(positive, -0.5, quad_segs=2), [full // 6 for full in strengths]
    for nucleus, strength in zip(positive, strengths, strict=True):
        fill(percent, nucleus, strength, slide.mpp)

    dab = percent * (0.01 + 0.0015 * noise(rng, slide.side, 1.5 / slide.mpp))
    # DAB hides the counterstain beneath it, and a little of it clings to any protein.
    counterstain = cv2.addWeighted(haematoxylin, 0.8, eosin, 0.16, 0) / (1 + 1.2 * dab)
    dab += eosin * (0.07 + 0.025 * noise(rng, slide.side, 120 / slide.mpp))
    return scan(rng, counterstain, dab, COUNTERSTAINED[slide.patient.site], slide.mpp)
