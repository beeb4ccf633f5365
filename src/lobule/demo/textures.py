"""The fine detail of stroma, cytoplasm and nuclei."""

import cv2
import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.spatial import Voronoi

from lobule.demo import fields
from lobule.demo.fields import SUBPIXEL_BITS, fixed_point
from lobule.demo.outlines import as_points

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


def collagen(rng: Generator, fibres: np.ndarray, side: int, mpp: float) -> np.ndarray:
    """Wavy bundles, fibrils and clefts, as a change in density from -1 to 1."""
    canvas = np.full((side, side), NEUTRAL, np.uint8)
    wavy = fibres + 0.3 * fields.noise(rng, len(fibres), 9 / fields.GRID_UM)
    flow = np.cos(wavy) + 1j * np.sin(wavy)
    for per_mm2, width, steps, shades in STROKES:
        path = [rng.uniform(0, side * mpp, (round(per_mm2 * (side * mpp / 1000) ** 2), 2))]
        heading = fields.at(flow, path[0])
        for _ in range(steps):
            ahead = fields.at(flow, path[-1])
            heading = np.where((ahead * heading.conj()).real < 0, -ahead, ahead)
            path.append(path[-1] + STEP_UM * as_points(heading))
        strokes = fixed_point(np.stack(path, axis=1), mpp)
        thickness = max(round(width / mpp), 1)
        for batch, shade in zip(np.array_split(strokes, 4 * len(shades)), shades * 4, strict=True):
            cv2.polylines(canvas, list(batch), False, (shade,), thickness, shift=SUBPIXEL_BITS)
        if width > 2:
            cv2.blur(canvas, (thickness // 2 + 1,) * 2, dst=canvas)
    return _relative(canvas)


def cell_bodies(rng: Generator, nuclei: pd.DataFrame, side: int, mpp: float) -> np.ndarray:
    """Each epithelial cell's own tone, and the pale borders between cells, as a change in density."""
    canvas = np.full((side, side), NEUTRAL, np.uint8)
    tiling = Voronoi(nuclei.loc[nuclei["label"] == "epithelial", ["x", "y"]].to_numpy())
    corners = fixed_point(tiling.vertices.clip(0, side * mpp), mpp)
    bodies = [corners[region] for region in tiling.regions if region and -1 not in region]
    for body, shade in zip(bodies, rng.normal(NEUTRAL, 17, len(bodies)).tolist(), strict=True):
        cv2.fillConvexPoly(canvas, body, (shade,), shift=SUBPIXEL_BITS)
    cv2.polylines(canvas, bodies[::2], True, (NEUTRAL - 45,), shift=SUBPIXEL_BITS)
    return _relative(canvas)


def nuclear_stain(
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
