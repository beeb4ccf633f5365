"""Nuclear histomorphometry of DCIS, against Oncotype DX risk (Li et al. 2019)."""

from dataclasses import dataclass, field
from enum import StrEnum

from lobule.settings import FileName, SlideAnalysisSettings

Distance = StrEnum("Distance", ["euclidean", "pearson"])


@dataclass(kw_only=True)
class MorphometrySettings(SlideAnalysisSettings):
    """The settings of `analysis=morphometry`. docs/studies/morphometry.md describes them."""

    regions: str | None = "duct"
    nuclei: list[str] | None = None
    smallest_um2: float = 4.0
    largest_um2: float = 1000.0
    fewest_nuclei: int = 20
    link_um: float = 12.5
    smoothing_um: float = 3.0
    texture_mpp: float = 0.5
    score: str | None = None
    covariates: list[FileName] = field(default_factory=list)
    rounds: int = 100
    top: int = 3
    seed: int = 0
    components: int = 2
    distance: Distance = Distance.euclidean
    second_cohort: FileName | None = None
    second_patients: FileName | None = None
    outcome: str | None = None
    event: str = "1"
    signature: list[str] | None = None


SETTINGS = MorphometrySettings
EXAMPLE = "cohort=nuclei.csv patients=scores.csv"
HELP = {
    "regions=duct": "the label of the DCIS outlines; none takes the whole image",
    "nuclei=[LABEL]": "the nuclei's labels; by default nucleus, a mask's foreground, and QuPath's cells",
    "score=score": "the column of `patients` with the Oncotype DX DCIS score",
    "covariates=[age,er]": "clinical variables, to test against the risk groups alone and in one model",
    "rounds=100": "balanced splits for each contrast",
    "top=3": "features kept in each split",
    "link_um=12.5": "nuclei nearer than this are joined into clusters",
    "second_cohort=FILE": "other patients, to whom the signature is applied",
    "second_patients=FILE": "their clinical table",
    "outcome=COLUMN": "its column of two outcomes",
    "event=1": "the outcome that high risk should predict",
}
