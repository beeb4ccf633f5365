"""The settings of the commands that don't train."""

from dataclasses import dataclass, field
from typing import Any

from lobule.errors import UserError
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
class InitSettings:
    """The settings of `lobule init`: the folder, and the published studies whose pipelines it gets."""

    out: FileName = "."
    studies: list[FileName] = field(default_factory=list)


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
    table: FileName | None = None
    patients: FileName | None = None
    patient_column: str | None = None
    device: Device = Device.auto


@dataclass(kw_only=True)
class EmbedSettings:
    """The settings of `lobule embed`. docs/embedding.md says what each means."""

    launcher: Launcher
    cohort: FileName | None = None
    out: FileName | None = None
    encoder: FileName | None = None
    weights: FileName = "hub"
    options: dict[str, Any] = field(default_factory=dict)
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    scale: Any = None
    patch: int | None = None
    mpp: float | None = None
    icc: bool = False
    batch_size: int | None = None
    device: Device = Device.auto

    def __post_init__(self) -> None:
        if self.patch is not None and not 32 <= self.patch <= 2048:
            raise UserError(f"patch={self.patch} is out of range. It must be from 32 to 2048.")
        is_whole = len(self.mean) == len(self.std) == 3
        in_range = all(0 <= value <= 1 for value in self.mean) and all(0 < value <= 1 for value in self.std)
        if (self.mean or self.std) and not (is_whole and in_range):
            raise UserError("Give both mean=[R,G,B] and std=[R,G,B], for pixel values from 0 to 1.")


@dataclass(kw_only=True)
class ProposeSettings:
    """The settings of `lobule propose`. docs/correcting.md says what each means."""

    run: FileName
    cohort: FileName
    out: FileName | None = None
    regions: int = 20
    random_regions: int | None = None
    region_um: float | None = None
    seed: int = 0
    mpp: float | None = None
    trained_mpp: Any = None
    masks: Masks = Masks.auto
    splits: FileName | None = None
    patients: FileName | None = None
    patient_column: str | None = None
    same_patients: bool | None = None
    distinct_ids: bool = False
    check_copies: bool = True
    device: Device = Device.auto

    def __post_init__(self) -> None:
        for key in ("regions", "random_regions"):
            if not 0 <= (getattr(self, key) or 0) <= 1000:
                raise UserError(f"{key}={getattr(self, key)} is out of range. It must be from 0 to 1000.")


@dataclass
class MergeSettings:
    """The settings of `lobule merge`. docs/correcting.md says what each means."""

    proposals: FileName
    corrections: FileName | None = None
    cohort: FileName | None = None
    out: FileName | None = None


@dataclass
class ViewSettings:
    """The settings of `lobule view`. docs/viewer.md says what each means."""

    cohort: FileName | None = None
    run: FileName | None = None
    predictions: FileName | None = None
    slide: FileName | None = None
    split: Side = Side.train
    port: int = 0
    mpp: float | None = None
    masks: Masks | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserError(
                f"port={self.port} is out of range. Give one from 1024 to 65535, or leave it out."
            )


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
