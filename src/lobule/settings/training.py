"""The settings that `check`, `split`, `tiles` and `train` share. conf/config.yaml has their defaults and meanings."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from lobule.errors import UserError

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
LauncherName = StrEnum("LauncherName", ["local", "slurm"])
FoldChoice = StrEnum("FoldChoice", ["best", "ensemble", "one", "any"])


# That of H&E tissue, for pixel values from 0 to 1. It applies when neither the user nor an encoder gives one.
# In a model's settings, an empty list stands for "not given".
USUAL_NORMALISATION = {"mean": [0.75, 0.62, 0.75], "std": [0.2, 0.2, 0.2]}


@dataclass
class Launcher:
    """Where jobs run, and with what resources. conf/launcher says what each setting means."""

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


@dataclass
class Preset:
    """A known data set, from conf/data: its name, and where its files lie in the study."""

    name: str | None
    manifest: str | None
    readers: str | None = None


@dataclass
class ModelSettings:
    """The task, the network and its normalisation. A saved model keeps these."""

    name: str
    task: str
    network: dict[str, Any]
    mean: list[float]
    std: list[float]
    standardise: bool
    flips: bool = False


@dataclass
class LossSettings:
    """The terms of the loss. Each task reads those that its `TaskSpec` lists."""

    dice: float
    boundary: Boundary
    boundary_weight: float
    hausdorff: float = 0.0
    agreement: float = 1.0
    function: dict[str, Any] = field(default_factory=dict)


@dataclass
class Augmentation:
    """The strength of each random change to a training patch; 0 turns it off."""

    flips: bool
    rotation: float
    scale: float
    distortion: float
    stain: float
    blur: float
    noise: float
    colour: float = 0.0
    jpeg: float = 0.0


@dataclass
class Border:
    """A band `um` microns wide along the outlines of the class `of`, learnt as one more class."""

    of: str | None
    um: float


@dataclass
class Splitting:
    """How patients are assigned to folds and to the test set."""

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

    @staticmethod
    def of(settings: Any, **changes: Any) -> "Splitting":
        """The split settings of a command that doesn't train. Any that it lacks take their defaults."""
        values: dict[str, Any] = {"folds": 3, "repeats": 1, "split_by": SplitBy.kfold}
        values |= {"test_fraction": 0.0, "split_seed": 0}
        values |= {key: value for key, value in vars(settings).items() if key in Splitting.__annotations__}
        return Splitting(**values | changes)


@dataclass
class Settings(Splitting):
    """Everything that decides a run, so that one line of overrides serves each command that prepares it."""

    cohort: FileName | None
    data: Preset
    out: FileName | None
    readers: FileName | None
    consensus: Consensus
    table: FileName | None
    target: str | None
    event: str | None
    event_value: Any
    horizon: float | None
    features: list[str] | None
    covariates: list[str] | None
    permutations: int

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
    train_fraction: float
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
    most_steps: int | None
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
