"""Painting a synthetic slide as amounts of haematoxylin and eosin, and turning those into a scanner's colours."""

from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import shapely.affinity
from numpy.random import Generator
from scipy.spatial import Voronoi

from lobule.demo.cells import RIM_UM
from lobule.demo.geometry import GRID_UM, SUBPIXEL_BITS, as_points, field_at, fill, fixed_point, noise
from lobule.demo.structures import Structure, distance_to

# Haematoxylin, eosin, and how strongly fibres, cell bodies and granules show in each material.
MATERIALS = {
    "glass": (0.0, 0.0, 0.0, 0.0, 0.0),
    "tissue": (0.04, 0.52, 1.0, 0.0, 0.10),
    "lobule": (0.05, 0.32, 0.8, 0.0, 0.14),
    "basement membrane": (0.07, 0.90, 0.2, 0.0, 0.06),
    "myoepithelium": (0.11, 0.30, 0.0, 0.5, 0.25),
    "duct": (0.25, 0.46, 0.0, 1.0, 0.14),
    "nest": (0.25, 0.46, 0.0, 1.0, 0.14),
    "acinus": (0.26, 0.52, 0.0, 0.6, 0.11),
    "lumen": (0.01, 0.03, 0.0, 0.0, 0.3),
    "cleft": (0.02, 0.12, 1.0, 0.0, 0.3),
    "secretion": (0.04, 0.30, 0.0, 0.0, 0.12),
    "necrosis": (0.10, 0.78, 0.0, 0.0, 0.2),
    "debris": (0.85, 0.6, 0.0, 0.0, 0.2),
    "vessel": (0.12, 0.85, 0.2, 0.0, 0.1),
    "blood": (0.01, 0.06, 0.0, 0.0, 0.3),
    "red cell": (0.0, 1.7, 0.0, 0.0, 0.08),
    "fat": (0.10, 0.55, 0.3, 0.0, 0.2),
    "adipocyte": (0.0, 0.01, 0.0, 0.0, 0.0),
}
CODES = {name: code for code, name in enumerate(MATERIALS)}
NEUTRAL = 128
STEP_UM = 4.0
# Strokes per square millimetre, their width in microns, their length in steps, and the shades they come in.
STROKES = (
    (2000, 4.0, 12, (75, 110, 155, 190)),
    (1400, 1.5, 7, (15, 45, 200)),
    (20000, 0.5, 6, (30, 75, 175, 220)),
)
# OpenCV fills every pixel that an outline touches, which adds about this much to a radius.
OVERDRAW_PX = 0.45
HAEMATOXYLIN_PERCENT = {"lymphocyte": 145, "stromal": 100, "epithelial": 105}
CARCINOMA_PERCENT_BY_GRADE = {1: 92, 2: 80, 3: 70}
OPTICAL_BLUR_UM = 0.32
LEVELS_PER_DENSITY = 80


def render(
    rng: Generator,
    tissue: Structure,
    nuclei: pd.DataFrame,
    outlines: np.ndarray,
    fibres: np.ndarray,
    side: int,
    mpp: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Paint a slide, and return its amounts of haematoxylin and of eosin, each `side` pixels square."""
    materials = _materials(rng, tissue, side, mpp)
    table = np.zeros((5, 256), np.float32)
    table[:, : len(MATERIALS)] = np.array(list(MATERIALS.values())).T
    haematoxylin, eosin, fibrous, cellular, granular = (cv2.LUT(materials, row) for row in table)

    # Reactive stroma takes the colour of cytoplasm, so that colour alone does not tell ducts from stroma.
    reactive = cv2.resize(_reactive(rng, tissue, side * mpp), (side, side)) * fibrous
    haematoxylin += 0.19 * reactive
    eosin -= 0.12 * reactive

    granules = noise(rng, side, 1.1 / mpp)
    density = _collagen(rng, fibres, side, mpp) * fibrous
    density += _cell_bodies(rng, nuclei, side, mpp) * cellular
    density += granules * granular
    density += 1
    np.maximum(density, 0, out=density)
    haematoxylin *= density
    eosin *= density * (1 + 0.08 * noise(rng, side, 90 / mpp))

    chromatin = _nuclear_stain(rng, nuclei, outlines, side, mpp)
    inside = np.flatnonzero(chromatin)
    haematoxylin.flat[inside] = chromatin.flat[inside] / 100 * (1 + 0.17 * granules.flat[inside])
    eosin.flat[inside] = 0.3
    return haematoxylin, eosin


def _reactive(rng: Generator, tissue: Structure, side_um: float) -> np.ndarray:
    """Patches of basophilic stroma, paler in invasive fields so that the nests stand out."""
    distance = distance_to(tissue.find("invasive"), side_um)
    patches = 0.3 + 0.55 * noise(rng, len(distance), 130 / GRID_UM)
    return np.clip(patches, 0, 1.1) * (1 - 0.75 * np.exp(-distance / 25))


def _materials(rng: Generator, tissue: Structure, side: int, mpp: float) -> np.ndarray:
    canvas = np.zeros((side, side), np.uint8)

    def paint(shape: shapely.Geometry, material: str) -> None:
        fill(canvas, shape, CODES[material], mpp)

    def sprinkle(shape: shapely.Geometry, material: str, per_um2: float, radii: tuple[float, float]) -> None:
        box = np.reshape(shape.bounds, (2, 2))
        spots = rng.uniform(box[0], box[1], (rng.poisson(per_um2 * np.ptp(box, axis=0).prod()), 2))
        for spot in fixed_point(spots[shapely.contains_xy(shape.buffer(-radii[0]), *spots.T)], mpp).tolist():
            radius = round(rng.uniform(*radii) / mpp * 2**SUBPIXEL_BITS)
            cv2.circle(canvas, spot, radius, (CODES[material],), cv2.FILLED, shift=SUBPIXEL_BITS)

    for structure in tissue.walk():
        outline, label = structure.outline, structure.label
        if label == "duct":
            paint(outline.buffer(rng.uniform(1.5, 3)), "basement membrane")
            paint(outline, "myoepithelium")
            paint(outline.buffer(-RIM_UM), "duct")
        elif label == "acinus":
            paint(outline.buffer(0.9, quad_segs=2), "basement membrane")
            paint(outline, "acinus")
        elif label == "nest":
            paint(shapely.affinity.translate(outline, *rng.normal(0, 1.2, 2)), "cleft")
            paint(outline, "nest")
        elif label == "necrosis":
            paint(outline, "lumen")
            paint(outline.buffer(-rng.uniform(0.5, 3)), "necrosis")
            sprinkle(outline.buffer(-1), "debris", 0.012, (0.4, 1.2))
        elif label in MATERIALS:
            paint(outline, label)
        if label == "lumen" and rng.random() < 0.4:
            paint(outline.buffer(-rng.uniform(1, 4)), "secretion")
        if label == "blood":
            sprinkle(outline, "red cell", 0.03, (1.6, 2.4))
    return canvas


def _collagen(rng: Generator, fibres: np.ndarray, side: int, mpp: float) -> np.ndarray:
    """Wavy bundles, fibrils and clefts, as a change in density from -1 to 1."""
    canvas = np.full((side, side), NEUTRAL, np.uint8)
    wavy = fibres + 0.3 * noise(rng, len(fibres), 9 / GRID_UM)
    flow = np.cos(wavy) + 1j * np.sin(wavy)
    for per_mm2, width, steps, shades in STROKES:
        path = [rng.uniform(0, side * mpp, (round(per_mm2 * (side * mpp / 1000) ** 2), 2))]
        heading = field_at(flow, path[0])
        for _ in range(steps):
            ahead = field_at(flow, path[-1])
            heading = np.where((ahead * heading.conj()).real < 0, -ahead, ahead)
            path.append(path[-1] + STEP_UM * as_points(heading))
        strokes = fixed_point(np.stack(path, axis=1), mpp)
        thickness = max(round(width / mpp), 1)
        for batch, shade in zip(np.array_split(strokes, 4 * len(shades)), shades * 4, strict=True):
            cv2.polylines(canvas, list(batch), False, (shade,), thickness, shift=SUBPIXEL_BITS)
        if width > 2:
            cv2.blur(canvas, (thickness // 2 + 1,) * 2, dst=canvas)
    return _relative(canvas)


def _cell_bodies(rng: Generator, nuclei: pd.DataFrame, side: int, mpp: float) -> np.ndarray:
    """Each epithelial cell's own tone, and the pale borders between cells, as a change in density."""
    canvas = np.full((side, side), NEUTRAL, np.uint8)
    tiling = Voronoi(nuclei.loc[nuclei["label"] == "epithelial", ["x", "y"]].to_numpy())
    corners = fixed_point(tiling.vertices.clip(0, side * mpp), mpp)
    bodies = [corners[region] for region in tiling.regions if region and -1 not in region]
    for body, shade in zip(bodies, rng.normal(NEUTRAL, 17, len(bodies)).tolist(), strict=True):
        cv2.fillConvexPoly(canvas, body, (shade,), shift=SUBPIXEL_BITS)
    cv2.polylines(canvas, bodies[::2], True, (NEUTRAL - 45,), shift=SUBPIXEL_BITS)
    return _relative(canvas)


def _nuclear_stain(
    rng: Generator, nuclei: pd.DataFrame, outlines: np.ndarray, side: int, mpp: float
) -> np.ndarray:
    """Haematoxylin in percent, 0 outside nuclei. Higher grades are paler and show nucleoli."""
    canvas = np.zeros((side, side), np.uint8)
    centres = nuclei[["x", "y"]].to_numpy()[:, None]
    spokes = outlines - centres
    rings = fixed_point(
        outlines - spokes * OVERDRAW_PX * mpp / np.linalg.norm(spokes, axis=2, keepdims=True), mpp
    )
    usual = nuclei["grade"].map(CARCINOMA_PERCENT_BY_GRADE).fillna(nuclei["label"].map(HAEMATOXYLIN_PERCENT))
    shades = (usual.to_numpy(float) * rng.lognormal(0, 0.15, len(nuclei))).clip(40, 190)
    for ring, shade in zip(rings, shades.tolist(), strict=True):
        cv2.fillPoly(canvas, [ring], (shade,), shift=SUBPIXEL_BITS)
        cv2.polylines(canvas, [ring], True, (0.75 * shade + 50,), shift=SUBPIXEL_BITS)
    grade = nuclei["grade"].fillna(1).to_numpy(float)
    prominent = rng.random(len(nuclei)) < 0.42 * (grade - 1)
    spots = (
        centres[:, 0] + 0.35 * spokes[np.arange(len(nuclei)), rng.integers(spokes.shape[1], size=len(nuclei))]
    )
    for spot, radius in zip(fixed_point(spots[prominent], mpp).tolist(), 0.3 * grade[prominent], strict=True):
        cv2.circle(
            canvas, spot, round(radius / mpp * 2**SUBPIXEL_BITS), (165,), cv2.FILLED, shift=SUBPIXEL_BITS
        )
    return canvas


def _relative(canvas: np.ndarray) -> np.ndarray:
    return cv2.LUT(canvas, np.arange(256, dtype=np.float32) / NEUTRAL - 1)


class Stain(NamedTuple):
    """A site's colours: the natural-log optical densities of red, green and blue per unit of dye, and bare glass."""

    haematoxylin: tuple[float, float, float]
    second: tuple[float, float, float]
    glass: tuple[int, int, int]


# The second dye is eosin here, and DAB below.
STAINS = {
    "north": Stain(haematoxylin=(1.08, 1.42, 0.74), second=(0.13, 0.86, 0.50), glass=(243, 241, 242)),
    "south": Stain(haematoxylin=(1.10, 1.32, 0.46), second=(0.09, 0.62, 0.22), glass=(244, 244, 249)),
}


COUNTERSTAINED = {
    "north": STAINS["north"]._replace(haematoxylin=(1.15, 1.05, 0.48), second=(0.55, 1.00, 1.45)),
    "south": STAINS["south"]._replace(haematoxylin=(1.10, 0.85, 0.32), second=(0.45, 0.92, 1.35)),
}


def scan(
    rng: Generator, haematoxylin: np.ndarray, second: np.ndarray, stain: Stain, mpp: float
) -> np.ndarray:
    """Turn amounts of two dyes into uint8 RGB by the Beer-Lambert law. Each slide's dyes vary a little."""
    dyes = np.array([stain.haematoxylin, stain.second]) * rng.lognormal(0, 0.1, (2, 1))
    dyes *= rng.lognormal(0, 0.035, dyes.shape)
    amounts = cv2.merge([cv2.convertScaleAbs(dye, alpha=100) for dye in (haematoxylin, second)])
    amounts = cv2.GaussianBlur(amounts, (0, 0), OPTICAL_BLUR_UM / mpp)
    density = cv2.transform(amounts, dyes.T * LEVELS_PER_DENSITY / 100)
    light = np.exp(-np.arange(256) / LEVELS_PER_DENSITY)[:, None, None] * stain.glass
    return cv2.LUT(density, light.round().astype(np.uint8))


def unmix(rgb: np.ndarray, stain: Stain) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the amounts of the two dyes in a picture, by colour deconvolution."""
    densities = -np.log(np.arange(256).clip(1)[:, None, None] / stain.glass).astype(np.float32)
    amounts = cv2.transform(cv2.LUT(rgb, densities), np.linalg.pinv([stain.haematoxylin, stain.second]).T)
    haematoxylin, second = cv2.split(np.maximum(amounts, 0))
    return haematoxylin, second
