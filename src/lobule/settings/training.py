"""What `check`, `split`, `tiles` and `train` share, so that one line of overrides serves them all."""

from dataclasses import dataclass
from typing import Any

from lobule.settings.kinds import (
    Boundary,
    Consensus,
    Device,
    FileName,
    LabelKind,
    Masks,
    Optimizer,
    SplitBy,
    Unmarked,
)
from lobule.settings.launcher import Launcher


@dataclass
class Preset:
    name: str | None
    manifest: str | None
    readers: str | None = None


@dataclass
class ModelSettings:
    name: str
    task: str
    network: dict[str, Any]
    mean: list[float]
    std: list[float]
    standardise: bool
    flips: bool = False


@dataclass
class LossSettings:
    dice: float
    boundary: Boundary
    boundary_weight: float
    hausdorff: float = 0.0
    agreement: float = 1.0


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
class Border:
    of: str | None
    um: float


@dataclass
class Splitting:
    folds: int
    repeats: int
    split_by: SplitBy
    splits: FileName | None
    test_fraction: float
    split_seed: int
    patients: FileName | None
    patient_column: str | None
    same_patients: bool | None
    distinct_ids: bool


@dataclass
class Settings(Splitting):
    cohort: FileName | None
    data: Preset
    out: FileName | None
    readers: FileName | None
    consensus: Consensus
    table: FileName | None
    target: str | None
    features: list[str] | None

    labels: LabelKind | None
    classes: Any
    unmarked: Unmarked | None
    masks: Masks
    mpp: float | None
    icc: bool
    predicted_truth: bool
    check_alignment: bool
    check_copies: bool

    only_fold: str | None
    final: bool

    scale: Any
    tiles: FileName | None
    tile_budget: float

    model: ModelSettings
    start_from: FileName | None
    seed: int
    steps: int | None
    passes: float
    set_aside: float
    patch: int | None
    batch_size: int
    optimizer: Optimizer
    momentum: float
    lr: float
    lr_decay: float | None
    weight_decay: float
    threshold: float | None
    loss: LossSettings
    augment: Augmentation
    border: Border
    largest_tile: float
    margin_um: float
    crops: int
    match_um: float
    tuned_on: list[str]
    device: Device
    workers: int | None
    launcher: Launcher
    overwrite: bool
    name: str | None
    checkpoint_minutes: float
