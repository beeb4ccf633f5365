"""Nuclei as a table of uneven ellipses, kept apart from each other. Lengths are in microns."""

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.spatial import KDTree

from lobule.demo.outlines import as_points

VERTICES = 16
GAP_UM = 0.3


def nuclei(
    rng: Generator,
    centres: np.ndarray,
    *,
    diameter: float,
    spread: float,
    stretch: float,
    angle: np.ndarray | float,
    **columns: object,
) -> pd.DataFrame:
    """`spread` is the deviation of the log diameter; it also makes outlines irregular."""
    radius = diameter / 2 * np.exp(spread * rng.normal(size=len(centres)).clip(-2.5, 2.5))
    uneven = 0.3 * spread
    radius /= (1 - uneven) * np.sinc(2 / VERTICES) ** 0.5  # Makes up for the dents and the straight sides.
    elongation = np.sqrt(1 + (stretch - 1) * rng.uniform(0.6, 1.4, len(centres)))
    geometry = {
        "x": centres[:, 0],
        "y": centres[:, 1],
        "long": radius * elongation,
        "short": radius / elongation,
    }
    return pd.DataFrame({**geometry, "angle": angle, "uneven": uneven, **columns})


def outlines(rng: Generator, table: pd.DataFrame) -> np.ndarray:
    """Vertices, as (nucleus, vertex, xy). Dents go inwards only, so nuclei that are apart stay apart."""
    x, y, long, short, angle, uneven = (
        table[["x", "y", "long", "short", "angle", "uneven"]].to_numpy().T[..., None]
    )
    turn = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    dents = sum(1 + np.cos(order * turn + rng.uniform(0, 7, x.shape)) for order in (3, 4)) * uneven / 2
    ellipse = long * np.cos(turn) + 1j * short * np.sin(turn)
    return as_points(x + 1j * y + ellipse * (1 - dents) * np.exp(1j * angle))


def kept_apart(table: pd.DataFrame) -> pd.DataFrame:
    """Drop each nucleus that would touch one that is kept from higher in the table."""
    centres = table[["x", "y"]].to_numpy()
    long, short, angle = table[["long", "short", "angle"]].to_numpy().T
    first, second = (
        KDTree(centres, balanced_tree=False).query_pairs(2 * long.max() + GAP_UM, output_type="ndarray").T
    )
    plane = centres[:, 0] + 1j * centres[:, 1]
    near = np.abs(plane[second] - plane[first]) < long[first] + long[second] + GAP_UM
    first, second = first[near], second[near]
    offset = plane[second] - plane[first]

    def reach(index: np.ndarray) -> np.ndarray:
        bearing = np.angle(offset) - angle[index]
        return np.hypot(long[index] * np.cos(bearing), short[index] * np.sin(bearing))

    clash = reach(first) + reach(second) + GAP_UM > np.abs(offset)
    kept = [True] * len(table)
    for earlier, later in sorted(zip(first[clash].tolist(), second[clash].tolist(), strict=True)):
        if kept[earlier]:
            kept[later] = False
    return table[kept].reset_index(drop=True)
