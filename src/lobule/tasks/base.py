"""What training, prediction and scoring ask of a task. Only the training half needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.data.sampling import Placing
from lobule.data.tiling import Labels
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings
from lobule.slides import Slide
from lobule.tasks.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor, nn

Thresholds = Mapping[str, float]


class Scoring(NamedTuple):
    in_microns: bool
    """Whether every image has a pixel size, so that areas from different scanners can be pooled."""
    match_um: float


class Monitor(Protocol):
    """Watches the patients set aside within a training fold."""

    def update(self, scores: "Tensor", planes: "Tensor") -> None: ...

    def best(self) -> tuple[float, Thresholds]:
        """The score, higher being better, and the thresholds that reach it."""


class Decoder(Protocol):
    """Turns one slide's scores into shapes, block by block."""

    def add(self, column: int, row: int, scores: np.ndarray, inner: tuple[slice, slice]) -> None:
        """`scores[inner]` is the block with its corner at (column, row); the rest is its surroundings."""

    def take(self, last: bool) -> pd.DataFrame:
        """Shapes that no later block can change, each given once; after the `last` block, all that are left."""


@runtime_checkable
class CandidateDecoder(Decoder, Protocol):
    """It also keeps what it found below its threshold, for average precision."""

    def write_candidates(self, shapes: Path) -> None:
        """Beside that file of shapes."""


class Task(Protocol):
    label_kind: str
    """What it learns from: "areas", "points" or the labels of whole "images"."""
    headline: tuple[str, ...]
    """The metrics shown in the terminal, the one that the monitor follows first."""
    legend: str
    """What the colours of `overlay` mean."""

    averages: bool
    """Whether its scores can be averaged over flips and folds."""

    def labels(self, case: Case, plan: Plan) -> Labels: ...

    def outputs(self, plan: Plan) -> int: ...

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        """Called with a list of logits, the main one first; the label planes; and the epoch, from 1."""

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        """Values from 0 to 1, starting with a channel per foreground class."""

    def thresholds(self, chosen: float | None) -> Thresholds:
        """The presets, or those that the user's `threshold` stands for."""

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor: ...

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts: ...

    def scorer(self, class_map: ClassMap) -> Scorer: ...

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        """An RGB picture of agreement and errors."""


@runtime_checkable
class ShapeTask(Task, Protocol):
    """Its scores make a map of the slide, and its predictions are the shapes in that map."""

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder: ...


@runtime_checkable
class RegionTask(ShapeTask, Protocol):
    """Its map has a class at every place."""

    def label_map(self, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> np.ndarray: ...


@runtime_checkable
class PatchTask(Task, Protocol):
    """Its network scores a patch as a whole. A patch's label planes are those of one pixel."""

    def placing(self, plan: Plan) -> Placing: ...


@runtime_checkable
class ImageTask(PatchTask, Protocol):
    """Its predictions are cells of a manifest."""

    def labelled(self, entry: Entry, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> Entry: ...


@runtime_checkable
class ObjectTask(PatchTask, Protocol):
    """It classifies shapes that are given, by people or by another model."""

    def centres(self, geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
        """Level-0 centres of the patches that show each shape: (shape, patch, 2)."""

    def classified(self, shapes: pd.DataFrame, scores: np.ndarray, plan: Plan, chained: bool) -> pd.DataFrame:
        """`scores` is (shape, patch, channel). `chained` shapes come from another model."""

    def columns(self, thresholds: Thresholds) -> dict[str, object]:
        """What the predictions' manifest must say for them to be read."""


def channel_softmax(logits: "Tensor") -> "Tensor":
    """Spelt out, since ONNX Runtime's own takes ten times as long over the few channels of a map."""
    powers = (logits - logits.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)


def placing_of(task: Task, plan: Plan) -> Placing | None:
    return task.placing(plan) if isinstance(task, PatchTask) else None
