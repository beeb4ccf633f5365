"""The immune infiltrate: how many lymphocytes, where, and of which kind. Lengths are in microns."""

import numpy as np
import pandas as pd
import shapely
from numpy.random import Generator

from lobule.demo import fields
from lobule.demo.clinical import IHC_SUBTYPES, PLANTED, Patient
from lobule.demo.nuclei import kept_apart, nuclei
from lobule.demo.structures import Structure

PERIDUCTAL_UM = 30.0
SCATTERED_SHARE = 0.1
OCCUPANCY_OF_INVASIVE_STROMA = 0.15


def infiltrate(
    rng: Generator,
    patient: Patient,
    tissue: Structure,
    residents: pd.DataFrame,
    spots: np.ndarray,
    side: float,
) -> pd.DataFrame:
    """Add lymphocytes at some spots, up to the patient's share of the cells outside invasive fields."""
    angle = rng.uniform(0, np.pi, len(spots))
    candidates = nuclei(rng, spots, diameter=5.2, spread=0.06, stretch=1.1, angle=angle, label="lymphocyte")
    candidates = kept_apart(pd.concat([residents, candidates], ignore_index=True)).iloc[len(residents) :]
    spots = candidates[["x", "y"]].to_numpy()
    in_field = fields.at(fields.distance_to(tissue.find("invasive"), side), spots) == 0
    chosen = in_field & (rng.random(len(spots)) < OCCUPANCY_OF_INVASIVE_STROMA)

    others = (~residents["compartment"].isin(["nest", "invasive"])).sum()
    total = others * patient.lymphocyte_share / (1 - patient.lymphocyte_share)
    for share, label, falloff in (
        (patient.periductal_share, "duct", 9.0),
        (1 - patient.periductal_share - SCATTERED_SHARE, "lymphoid cluster", 9.0),
        (SCATTERED_SHARE, "tissue", 1.0),
    ):
        distance = fields.at(fields.distance_to(tissue.find(label), side), spots)
        # The largest Gumbel-perturbed log weights are a weighted sample without replacement.
        appeal = rng.gumbel(size=len(spots)) - distance / falloff
        vacant = np.flatnonzero(~chosen & ~in_field)
        chosen[vacant[np.argsort(-appeal[vacant])[: round(share * total)]]] = True

    place = surroundings(tissue, spots[chosen])
    lymphocytes = candidates[chosen].assign(**place, ihc=_subtypes(rng, place["compartment"]))
    return pd.concat([residents, lymphocytes], ignore_index=True)


def surroundings(tissue: Structure, centres: np.ndarray) -> dict[str, np.ndarray]:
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
