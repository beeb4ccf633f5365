"""The typed schema of every command. The defaults of the cohort commands live in conf/."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

# Networks halve an image up to five times.
PATCH_MULTIPLE = 32

Unmarked = StrEnum("Unmarked", ["background", "unknown"])
Masks = StrEnum("Masks", ["auto", "binary", "index", "colour", "instance"])
SplitBy = StrEnum("SplitBy", ["kfold", "site", "patient"])
Device = StrEnum("Device", ["auto", "cpu", "cuda"])
Consensus = StrEnum("Consensus", ["median", "mean"])
Side = StrEnum("Side", ["train", "test"])
Boundary = StrEnum("Boundary", ["gaps", "edges"])


@dataclass
class Preset:
    name: str | None
    manifest: str | None


@dataclass
class ModelSettings:
    name: str
    task: str
    network: dict[str, Any]
    mean: list[float]
    std: list[float]
    standardise: bool


@dataclass
class LossSettings:
    dice: float
    boundary: Boundary
    boundary_weight: float
    hausdorff: float = 0.0


@dataclass
class Augmentation:
    flips: bool
    rotation: float
    scale: float
    distortion: float
    stain: float
    blur: float
    noise: float


@dataclass
class Settings:
    """Shared by `check`, `split`, `tiles` and `train`, so that one line of overrides serves them all."""

    cohort: str | None
    data: Preset
    out: str | None
    patients: str | None
    readers: str | None

    classes: Any
    unmarked: Unmarked | None
    masks: Masks
    mpp: float | None
    icc: bool

    folds: int
    repeats: int
    split_by: SplitBy
    splits: str | None
    test_fraction: float
    split_seed: int
    only_fold: str | None

    scale: Any
    tiles: str | None
    tile_budget: float

    model: ModelSettings
    seed: int
    steps: int | None
    passes: float
    patch: int | None
    batch_size: int
    lr: float
    lr_decay: float | None
    weight_decay: float
    threshold: float | None
    loss: LossSettings
    augment: Augmentation
    match_um: float
    device: Device
    workers: int | None
    overwrite: bool


@dataclass
class EvaluateSettings(Settings):
    predictions: str
    task: str = "segmentation"
    split: Side = Side.train


@dataclass
class AnalyseSettings:
    analysis: str
    table: str
    out: str | None = None
    consensus: Consensus = Consensus.median
    model: str | None = None
    order: list[str] | None = None


@dataclass
class ImportSettings:
    source: str
    path: str | None = None
    out: str | None = None
    pattern: str | None = None
    annotations: str | None = None


@dataclass
class ConvertSettings:
    annotations: str
    out: str | None = None
    image: str | None = None
    mpp: float | None = None
    masks: Masks = Masks.auto
    overwrite: bool = False


@dataclass
class InitSettings:
    out: str = "."
