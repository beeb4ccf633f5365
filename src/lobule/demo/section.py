"""One synthetic slide, from its layout to its pixels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lobule.demo import nuclei
from lobule.demo.cells import populate
from lobule.demo.clinical import Patient
from lobule.demo.fields import fibre_directions
from lobule.demo.layout import lay_out
from lobule.demo.render import render
from lobule.demo.stains import STAINS, scan
from lobule.demo.structures import Structure


@dataclass(frozen=True)
class Section:
    """All that is known of a slide before it is stained. Lengths are in microns, whatever the pixel size."""

    id: str
    side_um: float
    tissue: Structure
    nuclei: pd.DataFrame
    nuclear_outlines: np.ndarray
    fibres: np.ndarray


def cut_section(rng: np.random.Generator, patient: Patient, slide_id: str, side_um: float) -> Section:
    tissue = lay_out(rng, patient, side_um, slide_id)
    fibres = fibre_directions(rng, tissue, side_um)
    cells = populate(rng, patient, tissue, fibres, side_um)
    return Section(slide_id, side_um, tissue, cells, nuclei.outlines(rng, cells), fibres)


def photograph(rng: np.random.Generator, section: Section, site: str, mpp: float) -> np.ndarray:
    side = round(section.side_um / mpp)
    dyes = render(rng, section.tissue, section.nuclei, section.nuclear_outlines, section.fibres, side, mpp)
    return scan(rng, *dyes, STAINS[site], mpp)
