"""Which cells live in each structure. Lengths are in microns."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from lobule.demo import fields
from lobule.demo.clinical import PLANTED, Patient
from lobule.demo.lymphocytes import infiltrate, surroundings
from lobule.demo.nuclei import kept_apart, nuclei
from lobule.demo.outlines import around, jostled, lattice
from lobule.demo.structures import Structure

RIM_UM = 4.0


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
    clear = fields.distance_to(taken, side)
    inland = tissue.outline.buffer(-9)

    spots = lattice(rng, inland, 12, jitter=0.4)
    cellular = fields.at(fields.distance_to(tissue.find("invasive", "lobule", "duct"), side), spots)
    odds = 0.07 + 0.25 * np.exp(-cellular / 14)
    spots = spots[(fields.at(clear, spots) > 3) & (rng.random(len(spots)) < odds)]
    angle = fields.at(fibres, spots) + rng.normal(0, 0.12, len(spots))
    fibroblasts = nuclei(rng, spots, diameter=5.6, spread=0.14, stretch=3.6, angle=angle, label="stromal")
    tables.append(fibroblasts.assign(**surroundings(tissue, spots)))

    residents = kept_apart(pd.concat(tables, ignore_index=True))
    spots = lattice(rng, inland, 7.0, jitter=0.11)
    return infiltrate(rng, patient, tissue, residents, spots[fields.at(clear, spots) > 3], side)


def _carcinoma(rng: Generator, tumour: Structure, patient: Patient) -> pd.DataFrame:
    """In situ and invasive cells are alike. Nuclei scatter about one axis, more at a high score."""
    assert tumour.grade is not None
    diameter = PLANTED.nuclear_diameter_um_by_grade[tumour.grade]
    body = tumour.solid
    if tumour.label == "duct":
        body = body.intersection(tumour.outline.buffer(-RIM_UM))
    centres = jostled(rng, body.buffer(-0.6 * diameter, quad_segs=2).simplify(0.4), 1.35 * diameter + 1.4)
    scatter = rng.normal(0, np.radians(patient.orientation_sd_degrees), len(centres))
    return nuclei(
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
    rings = [around(rng, each.outline, lining.inset, lining.pitch, lining.jitter) for each in lined]
    centres, directions = zip(*rings, strict=True)
    angle = np.concatenate(directions) + lining.tilt
    return nuclei(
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
