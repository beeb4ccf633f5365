"""What `check`, `split`, `tiles` and `train` share, so that one line of overrides serves them all."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from lobule.errors import UserError

# The kinds of value that settings take.

# Networks halve an image up to five times.
PATCH_MULTIPLE = 32

# Taken as typed: Hydra can't parse `Müller/c.csv` or `data (1)/c.csv`, and would read `007` as a number.
FileName = Annotated[str, "as typed"]

Unmarked = StrEnum("Unmarked", ["background", "unknown"])
Masks = StrEnum("Masks", ["auto", "binary", "index", "colour", "instance", "inverted", "per_class"])
SplitBy = StrEnum("SplitBy", ["kfold", "site", "patient"])
Device = StrEnum("Device", ["auto", "cpu", "cuda"])
Consensus = StrEnum("Consensus", ["median", "mean"])
Side = StrEnum("Side", ["train", "test"])
Sides = StrEnum("Sides", ["train", "test", "all"])
Boundary = StrEnum("Boundary", ["gaps", "edges"])
LabelKind = StrEnum("LabelKind", ["images", "areas", "points"])
Optimizer = StrEnum("Optimizer", ["adamw", "muon", "sgd", "adagrad"])
FoldChoice = StrEnum("FoldChoice", ["best", "ensemble", "one", "any"])


# How pixels are normalised when neither the user nor a pretrained encoder says.

# Of H&E tissue, for pixel values from 0 to 1. In a model's settings, an empty list stands for "not given".
USUAL_NORMALISATION = {"mean": [0.75, 0.62, 0.75], "std": [0.2, 0.2, 0.2]}


# Where jobs run. conf/launcher says what each setting means.

LauncherName = StrEnum("LauncherName", ["local", "slurm"])


@dataclass
class Launcher:
    name: LauncherName = LauncherName.local
    jobs: int | None = None
    threads: int | None = None
    devices: int = 1

    partition: str | None = None
    account: str | None = None
    minutes: int = 240
    memory_gb: int = 32
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in ("jobs", "threads", "devices", "minutes", "memory_gb"):
            if (value := getattr(self, key)) is not None and value < 1:
                raise UserError(f"launcher.{key} must be at least 1, not {value}.")


# What `check`, `split`, `tiles` and `train` share, so that one line of overrides serves them all.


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
    function: dict[str, Any] = field(default_factory=dict)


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
    task_options: dict[str, Any]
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
