"""Further slides of the demo's patients: coarse copies with artefacts, and serial IHC sections.

Lengths are in microns.
"""

from collections.abc import Iterator

import cv2
import numpy as np
import pandas as pd
import shapely
from numpy.random import Generator

from lobule.annotations import write_geojson, write_shapes
from lobule.demo.cohort import STEPS_PER_PIXEL, as_centroids, manifest_row
from lobule.demo.geometry import as_points, blob, fill, noise
from lobule.demo.labels import StoredSlide, with_regions
from lobule.demo.render import COUNTERSTAINED, STAINS, scan, unmix
from lobule.slides import open_slide, write_pyramid

MARKED_MPP = 4.0
GLASS_PER_SIDE = 1.5
# Natural-log optical densities of red, green and blue.
INKS = {"blue": (2.6, 1.6, 0.35), "green": (2.4, 0.7, 1.4), "black": (2.3, 2.3, 2.2)}
GREY = (1.0, 1.0, 1.0)
DUST = (0.9, 1.0, 1.15)
MARKERS = {"cd4": "membrane", "cd8": "membrane", "foxp3": "nucleus"}
MEMBRANE_UM = 1.0


def marked_copy(slide: StoredSlide) -> Iterator[dict[str, str]]:
    """Write a coarse copy of a slide with pen marks, dust and a shadow, and yield its manifest row.

    It lies on more glass, and is for training and testing a tissue finder.
    """
    row = manifest_row(slide.patient, slide.id, "tissue.geojson") | {"image": f"slides/{slide.id}.marked.tif"}
    image, annotations = slide.folder / row["image"], slide.folder / row["annotations"]
    if not (image.exists() and annotations.exists()):
        pixels, shapes = _marked(slide)
        if not image.exists():
            write_pyramid(image, pixels, MARKED_MPP)
        if not annotations.exists():
            write_geojson(annotations, shapes)
    yield row


def _marked(slide: StoredSlide) -> tuple[np.ndarray, pd.DataFrame]:
    rng = slide.rng("artefacts")
    inner = int(slide.side * slide.mpp / MARKED_MPP)
    side = round(GLASS_PER_SIDE * inner)
    left, top = corner = rng.integers(side - inner, size=2)
    pixels = np.full((side, side, 3), STAINS[slide.patient.site].glass, np.uint8)
    pixels[top : top + inner, left : left + inner] = open_slide(slide.image).read(
        0, 0, inner, inner, MARKED_MPP
    )
    piece = slide.find("tissue")
    tissue = shapely.transform(piece["geometry"].item(), lambda xy: xy * slide.mpp + corner * MARKED_MPP)

    # The first stroke runs along the tissue's edge, half on it; the others keep more or less clear.
    strokes = [_stroke(rng, tissue, gap) for gap in (0, *rng.uniform(0.05, 0.2, 2) * inner * MARKED_MPP)]
    density = _shadow(rng, side)
    for stroke, ink in zip(strokes, rng.permutation(list(INKS.values())), strict=True):
        streaks = 1 + 0.15 * noise(rng, side, 40 / MARKED_MPP)
        density += _cover(stroke, side) * streaks[..., None] * ink * rng.uniform(0.7, 1.2)
    for shape, colour in _debris(rng, side * MARKED_MPP):
        density += _cover(shape, side) * colour

    clean = shapely.transform(tissue.difference(shapely.union_all(strokes)), lambda um: um / MARKED_MPP)
    piece = piece.assign(geometry=[shapely.set_precision(clean, 1 / STEPS_PER_PIXEL)])
    shapes = with_regions(slide.id, [shapely.box(0, 0, side, side)], piece)
    return (pixels * np.exp(-density)).round().astype(np.uint8), shapes


def _stroke(rng: Generator, tissue: shapely.Polygon, gap: float) -> shapely.Polygon:
    """An arc of a ring round the tissue, as a pathologist draws one."""
    ring, size = tissue.convex_hull.buffer(gap).exterior, tissue.area**0.5
    stops = (rng.random() + np.linspace(0, rng.uniform(0.12, 0.3), 24)) % 1
    path = shapely.get_coordinates(shapely.line_interpolate_point(ring, stops, normalized=True))
    path += rng.normal(0, 0.005 * size, path.shape).cumsum(axis=0)
    return shapely.LineString(path).buffer(size * rng.uniform(0.035, 0.06))


def _debris(rng: Generator, side_um: float) -> Iterator[tuple[shapely.Geometry, np.ndarray]]:
    """Dust, a bubble and the coverslip's edge. Tissue shows through them, and stays tissue."""
    specks = [
        blob(rng, centre, rng.uniform(3, 11), stretch=rng.uniform(1, 3), wobble=0.2)
        for centre in rng.uniform(0, side_um, (rng.integers(8, 25), 2))
    ]
    yield shapely.union_all(specks), np.multiply(DUST, rng.uniform(0.5, 1.2))
    bubble = blob(rng, rng.uniform(0.1, 0.9, 2) * side_um, rng.uniform(0.05, 0.11) * side_um, wobble=0.02)
    yield bubble, np.multiply(GREY, 0.06)
    yield bubble.exterior.buffer(rng.uniform(3, 6)), np.multiply(GREY, rng.uniform(0.5, 1.1))
    heading = np.exp(1j * (rng.integers(4) * np.pi / 2 + rng.normal(0, 0.03)))
    ends = side_um * (0.5 + as_points(heading * (rng.uniform(0.42, 0.48) + np.array([-1j, 1j]))))
    yield shapely.LineString(ends).buffer(rng.uniform(4, 9)), np.multiply(GREY, rng.uniform(0.3, 0.8))


def _shadow(rng: Generator, side: int) -> np.ndarray:
    """Light that falls off towards one edge."""
    ramp = rng.uniform(0.1, 0.35) * np.exp(-np.arange(side) / (side * rng.uniform(0.08, 0.2)))
    return np.rot90(np.tile(ramp[:, None], (side, 1, 3)), int(rng.integers(4)))


def _cover(shape: shapely.Geometry, side: int) -> np.ndarray:
    """The share of each pixel that a shape covers, as (row, column, 1)."""
    fine = np.zeros((4 * side, 4 * side), np.uint8)
    fill(fine, shape, 255, MARKED_MPP / 4)
    return cv2.resize(fine, (side, side), interpolation=cv2.INTER_AREA)[..., None] / 255


def ihc_sections(slide: StoredSlide, *, whole: bool) -> Iterator[dict[str, str]]:
    """Write a serial section for each marker, stained with DAB and haematoxylin, and yield their manifest rows.

    Only a patient's first slide has them. Their cells are labelled in the middle, or everywhere if `whole`.
    """
    if slide.number > 1:
        return
    ending = "truth.parquet" if whole else "cells.parquet"
    rows = {marker: manifest_row(slide.patient, f"{slide.id}-{marker}", ending) for marker in MARKERS}
    if unstained := [marker for marker in MARKERS if not (slide.folder / rows[marker]["image"]).exists()]:
        with_eosin = open_slide(slide.image).read(0, 0, slide.side, slide.side)
        dyes = unmix(with_eosin, STAINS[slide.patient.site])
        for marker in unstained:
            write_pyramid(slide.folder / rows[marker]["image"], _stained(slide, marker, *dyes), slide.mpp)
    cells = as_centroids(slide.nuclei)
    for marker, row in rows.items():
        if not (path := slide.folder / row["annotations"]).exists():
            named = cells.assign(label=cells["label"].mask(cells["ihc"] == marker, "positive"))
            write_shapes(path, _ihc_shapes(slide, named, whole))
        yield row | {"stain": marker, "section_of": slide.id}


def _ihc_shapes(slide: StoredSlide, cells: pd.DataFrame, whole: bool) -> pd.DataFrame:
    if whole:
        return with_regions(slide.id, [slide.whole], slide.find("tissue", "duct", "invasive"), cells)
    return with_regions(slide.id, [slide.middle], cells[shapely.contains(slide.middle, cells["geometry"])])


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
