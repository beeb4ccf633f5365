"""The settings of the commands that don't train."""

from dataclasses import dataclass
from typing import Any

from lobule.settings.training import (
    Device,
    FileName,
    FoldChoice,
    Launcher,
    Masks,
    Settings,
    Side,
    Sides,
    Unmarked,
)

# The settings of the commands that don't train.


@dataclass
class EvaluateSettings(Settings):
    predictions: FileName | None = None
    run: FileName | None = None
    task: str = "segmentation"
    split: Side = Side.train
    trained_mpp: Any = None


@dataclass(kw_only=True)
class PredictSettings:
    run: Any
    launcher: Launcher
    cohort: FileName | None = None
    images: FileName | None = None
    out: FileName | None = None
    mpp: float | None = None
    trained_mpp: Any = None
    masks: Masks = Masks.auto
    within: str | None = None
    models: FoldChoice = FoldChoice.best
    same_patients: bool | None = None
    flips: bool | None = None
    probabilities: bool = False
    uncertainty: bool = False
    device: Device = Device.auto


@dataclass
class ExportSettings:
    run: FileName
    fold: str | None = None
    out: FileName | None = None


@dataclass(kw_only=True)
class AnalyseSettings:
    """Each analysis extends this."""

    analysis: str
    out: FileName | None = None


@dataclass(kw_only=True)
class SlideAnalysisSettings(AnalyseSettings):
    cohort: FileName | None = None
    patients: FileName | None = None
    patient_column: str | None = None
    mpp: float | None = None
    masks: Masks = Masks.auto
    unmarked: Unmarked | None = None
    classes: Any = None
    split: Sides = Sides.train
    folds: int = 3
    splits: FileName | None = None
    split_seed: int = 0
    check_copies: bool = True
    distinct_ids: bool = False
    same_patients: bool | None = None


@dataclass
class ImportSettings:
    source: str
    path: FileName | None = None
    out: FileName | None = None
    pattern: FileName | None = None
    annotations: FileName | None = None
    mpp: float | None = None


@dataclass
class ConvertSettings:
    annotations: FileName
    out: FileName | None = None
    image: FileName | None = None
    mpp: float | None = None
    masks: Masks = Masks.auto
    overwrite: bool = False


@dataclass
class InitSettings:
    out: FileName = "."


# The settings of `lobule compare`.


@dataclass
class CompareSettings:
    runs: list[FileName]
    # Taken as typed too, since it may hold a class's name, as in `f1/CD8+`.
    metric: FileName | None = None
    out: FileName | None = None
