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


@dataclass
class EvaluateSettings(Settings):
    """The settings of `lobule evaluate`. It reads a cohort as training does."""

    predictions: FileName | None = None
    run: FileName | None = None
    task: str = "segmentation"
    split: Side = Side.train
    trained_mpp: Any = None


@dataclass(kw_only=True)
class PredictSettings:
    """The settings of `lobule predict`. `run` is one run's folder, or a list of them to chain."""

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
    """The settings of `lobule export`."""

    run: FileName
    fold: str | None = None
    out: FileName | None = None


@dataclass(kw_only=True)
class AnalyseSettings:
    """The settings that every analysis has. Each extends this class."""

    analysis: str
    out: FileName | None = None


@dataclass(kw_only=True)
class SlideAnalysisSettings(AnalyseSettings):
    """The settings of an analysis that reads a cohort's slides and annotations."""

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
    """The settings of `lobule import`."""

    source: str
    path: FileName | None = None
    out: FileName | None = None
    pattern: FileName | None = None
    annotations: FileName | None = None
    mpp: float | None = None


@dataclass
class ConvertSettings:
    """The settings of `lobule convert`."""

    annotations: FileName
    out: FileName | None = None
    image: FileName | None = None
    mpp: float | None = None
    masks: Masks = Masks.auto
    overwrite: bool = False


@dataclass
class CompareSettings:
    """The settings of `lobule compare`."""

    runs: list[FileName]
    # Taken as typed too, since it may hold a class's name, as in `f1/CD8+`.
    metric: FileName | None = None
    out: FileName | None = None
