"""Paint a laid-out slide as amounts of haematoxylin and eosin."""

import cv2
import numpy as np
import pandas as pd
import shapely.affinity
from numpy.random import Generator

from lobule.demo import fields
from lobule.demo.cells import RIM_UM
from lobule.demo.fields import SUBPIXEL_BITS, fill, fixed_point, noise
from lobule.demo.structures import Structure
from lobule.demo.textures import cell_bodies, collagen, nuclear_stain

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


def render(
    rng: Generator,
    tissue: Structure,
    nuclei: pd.DataFrame,
    outlines: np.ndarray,
    fibres: np.ndarray,
    side: int,
    mpp: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Haematoxylin and eosin, each `side` pixels square."""
    materials = _materials(rng, tissue, side, mpp)
    table = np.zeros((5, 256), np.float32)
    table[:, : len(MATERIALS)] = np.array(list(MATERIALS.values())).T
    haematoxylin, eosin, fibrous, cellular, granular = (cv2.LUT(materials, row) for row in table)

    # Reactive stroma takes the colour of cytoplasm, so that colour alone does not tell ducts from stroma.
    reactive = cv2.resize(_reactive(rng, tissue, side * mpp), (side, side)) * fibrous
    haematoxylin += 0.19 * reactive
    eosin -= 0.12 * reactive

    granules = noise(rng, side, 1.1 / mpp)
    density = collagen(rng, fibres, side, mpp) * fibrous
    density += cell_bodies(rng, nuclei, side, mpp) * cellular
    density += granules * granular
    density += 1
    np.maximum(density, 0, out=density)
    haematoxylin *= density
    eosin *= density * (1 + 0.08 * noise(rng, side, 90 / mpp))

    chromatin = nuclear_stain(rng, nuclei, outlines, side, mpp)
    inside = np.flatnonzero(chromatin)
    haematoxylin.flat[inside] = chromatin.flat[inside] / 100 * (1 + 0.17 * granules.flat[inside])
    eosin.flat[inside] = 0.3
    return haematoxylin, eosin


def _reactive(rng: Generator, tissue: Structure, side_um: float) -> np.ndarray:
    """Patches of basophilic stroma, paler in invasive fields so that the nests stand out."""
    distance = fields.distance_to(tissue.find("invasive"), side_um)
    patches = 0.3 + 0.55 * noise(rng, len(distance), 130 / fields.GRID_UM)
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
