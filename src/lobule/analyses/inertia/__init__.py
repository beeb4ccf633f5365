"""The spread of colours in epithelium and stroma, as a sign of cancer (Mittal et al. 2019)."""

import math
from dataclasses import dataclass
from enum import StrEnum

from lobule.errors import UserError
from lobule.settings import SlideAnalysisSettings

Cleanup = StrEnum("Cleanup", ["tiles", "lighter", "none"])
Area = StrEnum("Area", ["compartment", "image"])
CLUSTER_COUNTS = (2, 3, 4, 5)


@dataclass(kw_only=True)
class InertiaSettings(SlideAnalysisSettings):
    """The settings of `analysis=inertia`. docs/studies/inertia.md describes them."""

    group: str = "label"
    positive: list[str] | None = None
    clusters: int = 5
    normalise: Area = Area.compartment
    cleanup: Cleanup = Cleanup.tiles
    majority: int = 3
    tile_um: float = 24.0
    pixel_um: float = 0.5
    min_area_um2: float = 5000.0

    def check(self) -> None:
        """Raise `UserError` for a setting that is out of range."""
        for key, valid, wanted in (
            ("clusters", self.clusters in CLUSTER_COUNTS, "from 2 to 5"),
            ("majority", self.majority in range(1, 16, 2), "odd, from 1 to 15"),
            ("pixel_um", 0.1 <= self.pixel_um <= 16, "from 0.1 to 16"),
            ("tile_um", self.pixel_um <= self.tile_um <= 1000, "from pixel_um to 1000"),
            ("min_area_um2", 0 <= self.min_area_um2 < math.inf, "0 or more"),
        ):
            if not valid:
                raise UserError(f"{key}={getattr(self, key)} is out of range. It must be {wanted}.")


SETTINGS = InertiaSettings
EXAMPLE = "cohort=cores.csv positive=[ductal,lobular]"
HELP = {
    "cohort=FILE": "a manifest with the areas epithelium, stroma and other (default: the synthetic demo)",
    "classes={Tumor:epithelium}": "rename labels",
    "group=label": "the diagnosis: a column of the manifest, or of patients=FILE",
    "positive=[A,B]": "the diagnoses that are cancer (default: cancer and malignant; on the demo, adjacent)",
    "clusters=5": "the number of clusters that is compared and shown; 2 to 5 are all measured",
    "normalise=compartment|image": "the area by which inertia is divided for the ROC curve",
    "cleanup=tiles|lighter|none": "what the two-cluster clean-up removes",
    "majority=3": "the side of the majority filter, in tiles; 1 turns it off",
    "tile_um=24": "the side of a tile, for areas that don't state their own",
    "pixel_um=0.5": "the scale at which all slides are read",
    "min_area_um2=5000": "a slide with less epithelium or stroma is left out",
}
