"""Placing a synthetic slide's cells: carcinoma, linings, fibroblasts and lymphocytes. Lengths are in microns.

A cell is its nucleus, an uneven ellipse that touches no other.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from numpy.random import Generator
from scipy.spatial import KDTree

from lobule.demo.clinical import IHC_SUBTYPES, PLANTED, Patient
from lobule.demo.geometry import as_points, field_at, lattice, packed_points, points_along
from lobule.demo.structures import Structure, distance_to

RIM_UM = 4.0
PERIDUCTAL_UM = 30.0
SCATTERED_SHARE = 0.1
OCCUPANCY_OF_INVASIVE_STROMA = 0.15
VERTICES = 16
GAP_UM = 0.3


class Lining(NamedTuple):
    """A single file of cells along the inside of an outline."""

    label: str
    compartment: str
    inset: float
    pitch: float
    jitter: float
    diameter: float
    stretch: float
    tilt: float = 0.0


LININGS = {
    "duct": Lining(
        "epithelial", "myoepithelium", inset=2.2, pitch=15, jitter=0.22, diameter=4.6, stretch=2.4
    ),
    "acinus": Lining(
        "epithelial", "acinus", inset=4.2, pitch=6.2, jitter=0.05, diameter=5.2, stretch=1.25, tilt=np.pi / 2
    ),
    "vessel": Lining("stromal", "vessel", inset=1.2, pitch=19, jitter=0.15, diameter=3.8, stretch=2.8),
}


def populate(
    rng: Generator, patient: Patient, tissue: Structure, fibres: np.ndarray, side: float
) -> pd.DataFrame:
    """Every nucleus of a slide, with its `label`, `compartment`, `parent`, `grade` and `ihc`."""
    tables = [_carcinoma(rng, tumour, patient) for tumour in tissue.find("duct", "nest")]
    tables += [
        _lining(rng, found, lining) for label, lining in LININGS.items() if (found := tissue.find(label))
    ]
    taken = tissue.find("duct", "nest", "acinus", "vessel", "fat")
    clear = distance_to(taken, side)
    inland = tissue.outline.buffer(-9)

    spots = lattice(rng, inland, 12, jitter=0.4)
    cellular = field_at(distance_to(tissue.find("invasive", "lobule", "duct"), side), spots)
    odds = 0.07 + 0.25 * np.exp(-cellular / 14)
    spots = spots[(field_at(clear, spots) > 3) & (rng.random(len(spots)) < odds)]
    angle = field_at(fibres, spots) + rng.normal(0, 0.12, len(spots))
    fibroblasts = _make_nuclei(
        rng, spots, diameter=5.6, spread=0.14, stretch=3.6, angle=angle, label="stromal"
    )
    tables.append(fibroblasts.assign(**_surroundings(tissue, spots)))

    residents = _without_overlaps(pd.concat(tables, ignore_index=True))
    spots = lattice(rng, inland, 7.0, jitter=0.11)
    return _add_lymphocytes(rng, patient, tissue, residents, spots[field_at(clear, spots) > 3], side)


def _carcinoma(rng: Generator, tumour: Structure, patient: Patient) -> pd.DataFrame:
    """The nuclei of one duct or nest. They scatter about one axis, more widely at a higher Oncotype DX score."""
    assert tumour.grade is not None
    diameter = PLANTED.nuclear_diameter_um_by_grade[tumour.grade]
    body = tumour.solid
    if tumour.label == "duct":
        body = body.intersection(tumour.outline.buffer(-RIM_UM))
    centres = packed_points(
        rng, body.buffer(-0.6 * diameter, quad_segs=2).simplify(0.4), 1.35 * diameter + 1.4
    )
    scatter = rng.normal(0, np.radians(patient.orientation_sd_degrees), len(centres))
    return _make_nuclei(
        rng,
        centres,
        diameter=diameter,
        spread=PLANTED.nuclear_log_diameter_sd_by_grade[tumour.grade],
        stretch=1.35,
        angle=rng.uniform(0, np.pi) + scatter,
        label="epithelial",
        compartment=tumour.label,
        parent=tumour.id,
        grade=tumour.grade,
    )


def _lining(rng: Generator, lined: list[Structure], lining: Lining) -> pd.DataFrame:
    rings = [points_along(rng, each.outline, lining.inset, lining.pitch, lining.jitter) for each in lined]
    centres, directions = zip(*rings, strict=True)
    angle = np.concatenate(directions) + lining.tilt
    return _make_nuclei(
        rng,
        np.concatenate(centres),
        diameter=lining.diameter,
        spread=0.09,
        stretch=lining.stretch,
        angle=angle + rng.normal(0, 0.4 / lining.stretch**2, len(angle)),
        label=lining.label,
        compartment=lining.compartment,
        parent=np.repeat([each.id for each in lined], [len(ring) for ring in centres]),
    )


def _add_lymphocytes(
    rng: Generator,
    patient: Patient,
    tissue: Structure,
    residents: pd.DataFrame,
    spots: np.ndarray,
    side: float,
) -> pd.DataFrame:
    """Add lymphocytes to the `residents`, at some of the free `spots`.

    Outside invasive fields they make up the patient's planted share of all cells.
    """
    angle = rng.uniform(0, np.pi, len(spots))
    candidates = _make_nuclei(
        rng, spots, diameter=5.2, spread=0.06, stretch=1.1, angle=angle, label="lymphocyte"
    )
    candidates = _without_overlaps(pd.concat([residents, candidates], ignore_index=True)).iloc[
        len(residents) :
    ]
    spots = candidates[["x", "y"]].to_numpy()
    in_field = field_at(distance_to(tissue.find("invasive"), side), spots) == 0
    chosen = in_field & (rng.random(len(spots)) < OCCUPANCY_OF_INVASIVE_STROMA)

    others = (~residents["compartment"].isin(["nest", "invasive"])).sum()
    total = others * patient.lymphocyte_share / (1 - patient.lymphocyte_share)
    for share, label, falloff in (
        (patient.periductal_share, "duct", 9.0),
        (1 - patient.periductal_share - SCATTERED_SHARE, "lymphoid cluster", 9.0),
        (SCATTERED_SHARE, "tissue", 1.0),
    ):
        distance = field_at(distance_to(tissue.find(label), side), spots)
        # The largest Gumbel-perturbed log weights are a weighted sample without replacement.
        appeal = rng.gumbel(size=len(spots)) - distance / falloff
        vacant = np.flatnonzero(~chosen & ~in_field)
        chosen[vacant[np.argsort(-appeal[vacant])[: round(share * total)]]] = True

    place = _surroundings(tissue, spots[chosen])
    lymphocytes = candidates[chosen].assign(**place, ihc=_subtypes(rng, place["compartment"]))
    return pd.concat([residents, lymphocytes], ignore_index=True)


def _surroundings(tissue: Structure, centres: np.ndarray) -> dict[str, np.ndarray]:
    """The compartment and parent structure of cells that lie in stroma."""
    compartment = np.full(len(centres), "stroma", object)
    parent = np.full(len(centres), tissue.id, object)
    points = shapely.points(centres)
    ducts = tissue.find("duct")
    nearest = shapely.STRtree([duct.outline for duct in ducts]).query_nearest(points, PERIDUCTAL_UM)
    compartment[nearest[0]] = "periductal"
    parent[nearest[0]] = np.array([duct.id for duct in ducts])[nearest[1]]
    for structure in tissue.find("lymphoid cluster", "lobule", "invasive"):
        inside = shapely.contains_xy(structure.outline, *centres.T)
        compartment[inside], parent[inside] = structure.label, structure.id
    return {"compartment": compartment, "parent": parent}


def _subtypes(rng: Generator, compartments: np.ndarray) -> np.ndarray:
    planted = PLANTED.ihc_shares_by_compartment
    shares = [list(planted.get(name, planted["stroma"]).values()) for name in compartments]
    return np.array(IHC_SUBTYPES)[rng.multinomial(1, shares).argmax(axis=1)]


def _make_nuclei(
    rng: Generator,
    centres: np.ndarray,
    *,
    diameter: float,
    spread: float,
    stretch: float,
    angle: np.ndarray | float,
    **columns: object,
) -> pd.DataFrame:
    """A table with a nucleus of random size and elongation at each centre.

    Args:
        rng: The source of randomness.
        centres: The positions.
        diameter: The median diameter.
        spread: The standard deviation of the log diameter. It also makes outlines irregular.
        stretch: The typical length over the width.
        angle: The direction of the long axis, in radians.
        **columns: Further columns of the table.
    """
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


def nuclear_outlines(rng: Generator, table: pd.DataFrame) -> np.ndarray:
    """The vertices of each nucleus, in the shape (nucleus, vertex, xy).

    Dents only go inwards, so nuclei that are apart stay apart.
    """
    x, y, long, short, angle, uneven = (
        table[["x", "y", "long", "short", "angle", "uneven"]].to_numpy().T[..., None]
    )
    turn = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    dents = sum(1 + np.cos(order * turn + rng.uniform(0, 7, x.shape)) for order in (3, 4)) * uneven / 2
    ellipse = long * np.cos(turn) + 1j * short * np.sin(turn)
    return as_points(x + 1j * y + ellipse * (1 - dents) * np.exp(1j * angle))


def _without_overlaps(table: pd.DataFrame) -> pd.DataFrame:
    """Drop each nucleus that would touch an earlier one in the table."""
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
