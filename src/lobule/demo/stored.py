"""A demo that is on disk, read back so that further labels and slides can be derived from its truth."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import read_annotations
from lobule.demo.clinical import Patient, draw_patient
from lobule.demo.cohort import TRUTH_VERSION
from lobule.demo.truth import middle
from lobule.errors import UserError, refuse_newer


@dataclass(frozen=True)
class StoredSlide:
    """An H&E slide of the demo. Its shapes are in level-0 pixels, of which it is `side` wide."""

    folder: Path
    seed: int
    patient: Patient
    number: int
    side: int
    mpp: float

    @property
    def id(self) -> str:
        return f"{self.patient.id}-{self.number}"

    @property
    def image(self) -> Path:
        return self.folder / "slides" / f"{self.id}.tif"

    @cached_property
    def structures(self) -> pd.DataFrame:
        return read_annotations(self.folder / "truth" / f"{self.id}.structures.parquet").shapes

    @cached_property
    def nuclei(self) -> pd.DataFrame:
        return read_annotations(self.folder / "truth" / f"{self.id}.nuclei.parquet").shapes

    @property
    def whole(self) -> shapely.Polygon:
        return shapely.box(0, 0, self.side, self.side)

    @property
    def middle(self) -> shapely.Polygon:
        return middle(self.side)

    def find(self, *labels: str) -> pd.DataFrame:
        return self.structures[self.structures["label"].isin(labels)]

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream of its own, so that neither other patients nor the order of asking changes a file."""
        return np.random.default_rng([self.seed, 3, zlib.crc32(f"{self.id} {purpose}".encode())])


def stored_slides(folder: Path) -> Iterator[StoredSlide]:
    """The slides as they were drawn, whatever has since been done to cohort.csv."""
    path = folder / "truth" / "truth.json"
    try:
        truth = json.loads(path.read_bytes())
        refuse_newer(path, truth["version"], TRUTH_VERSION)
        seed, mpp, patients = truth["seed"], truth["mpp"], range(truth["patients"])
        side = round(truth["side_um"] / mpp)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged, so {folder} is not a whole demo. "
            "Move the folder away to have the demo drawn again."
        ) from error
    for patient in (draw_patient(seed, index) for index in patients):
        for number in range(1, patient.slides + 1):
            yield StoredSlide(folder, seed, patient, number, side, mpp)
