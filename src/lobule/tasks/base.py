"""What training, prediction and scoring ask of a task. Only the training half needs torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.evaluation import Counts, Scorer
from lobule.frame import Window
from lobule.settings import LossSettings
from lobule.tasks.plan import Plan
from lobule.tiles.cutting import Labels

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

    def finish(self) -> pd.DataFrame: ...


class Task(Protocol):
    label_kind: str
    """What it learns from: "areas", "points" or the labels of whole "images"."""
    headline: tuple[str, ...]
    """The metrics shown in the terminal, the one that the monitor follows first."""
    legend: str
    """What the colours of `overlay` mean."""

    def labels(self, case: Case, class_map: ClassMap) -> Labels: ...

    def outputs(self, plan: Plan) -> int: ...

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        """Called with a list of logits, the main one first; the label planes; and the epoch, from 1."""

    def scores(self, logits: "Tensor") -> "Tensor":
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
    """Its network scores every pixel, and its predictions are shapes."""

    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder: ...


@runtime_checkable
class ImageTask(Task, Protocol):
    """Its network scores a patch as a whole, and its predictions are cells of a manifest."""

    def labelled(
        self, entry: Entry, scores: np.ndarray, plan: Plan, shares: Mapping[str, float]
    ) -> Entry: ...
