"""DCIS grades of lesions and patients, by observers and by a model (Wetstein et al. 2021)."""

from dataclasses import dataclass, field

from lobule.settings import Consensus, FileName, SlideAnalysisSettings


@dataclass(kw_only=True)
class GradingSettings(SlideAnalysisSettings):
    """The settings of `analysis=grading`. docs/studies/grading.md describes them."""

    readers: FileName | None = None
    predictions: FileName | None = None
    order: list[str] = field(default_factory=lambda: ["1", "2", "3"])
    percentile: float | None = None
    consensus: Consensus = Consensus.median


SETTINGS = GradingSettings
EXAMPLE = "cohort=lesions.csv readers=grades.csv predictions=predicted/cohort.csv"
HELP = {
    "cohort=FILE": "a manifest with the lesions' outlines (default: the synthetic demo)",
    "readers=FILE": "the observers' grades, by slide_id and object_id (default: the lesions' labels)",
    "predictions=FILE": "the manifest of a model's grades",
    "order=[1,2,3]": "the grades, from the lowest",
    "classes={low:1}": "rename the lesions' labels",
    "percentile=80": "the lesion that gives the model's patient grade (default: as the predictions say, else 80)",
    "consensus=median|mean": "how a tie between observers is settled",
}
