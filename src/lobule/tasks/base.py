"""The base classes of tasks, with defaults for all that a task need not say. Importing them needs no torch.

Task                  any task: its settings, classes and scores
  PixelTask           a network that learns from patches of images
    ShapeTask         predicts a map of the slide, decoded into shapes
      RegionTask      ... which has a class at every pixel
    PatchTask         predicts one vector for a patch
      ImageTask       ... and from those a label for the whole image
      ObjectTask      ... and from those a label for each given shape
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.inventory import Inventory, class_name
from lobule.cohort.manifest import Entry
from lobule.data.sampling import Placing
from lobule.data.store import PatientTiles
from lobule.data.tiling import Labels, Scale
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.files import digest, digest_files
from lobule.frame import Window
from lobule.palette import Verdict
from lobule.settings import PATCH_MULTIPLE, LossSettings, Settings
from lobule.slides import Slide
from lobule.tasks.plan import NUCLEUS_UM, Plan, Sizes, TrainingImages
from lobule.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

Thresholds = Mapping[str, float]
Judged = dict[Verdict, np.ndarray]

OBJECTS_PER_PATCH = 2.5
SMALLEST_PATCH, LARGEST_PATCH = 96, 512
# A labelled image is shrunk to fit one patch of this side, unless that would lose its cells.
IMAGE_PIXELS, MOST_SHRINKING = 256, 4
PICTURE_SIDE = 256


class Scoring(NamedTuple):
    """How predictions are compared with the truth.

    Attributes:
        in_microns: Whether every image has a pixel size, so that areas from different scanners can be pooled.
        match_um: How near a predicted point must be to a true one.
    """

    in_microns: bool
    match_um: float


class Monitor(Protocol):
    """Scores the validation patients' patches after each round, to choose the checkpoint and thresholds."""

    metric: str
    """The name of its score in the training curves."""

    def update(self, scores: "Tensor", targets: "Tensor") -> None:
        """Take in a batch of the task's scores."""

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
    """A decoder that also keeps what it found below its threshold, for the FROC curve and average precision."""

    def write_candidates(self, shapes: Path) -> None:
        """Write those candidates beside this file of predicted shapes."""


class Task(ABC):
    """What every task has, whatever it learns from: its settings, its classes and its scores.

    Attributes:
        spec: The kind of label and the settings that it reads.
        headline: The metrics shown in the terminal and at the top of the report, the main one first.
        aim: Completes "The network was trained to ...", before the list of classes.
        conjunction: Joins the last two classes in that list.
        legend: What the colours of its pictures mean.
    """

    spec: TaskSpec
    headline: tuple[str, ...]
    aim = "predict"
    conjunction = "and"
    legend = ""

    @property
    def label_kind(self) -> str:
        return self.spec.label_kind or ""

    @property
    def has_shapes(self) -> bool:
        """Whether its labels are shapes in annotation files, rather than cells of a table."""
        return self.label_kind in ("areas", "points")

    @cached_property
    def source_digests(self) -> list[str]:
        """Digests of the files that define a user's task, so that editing one invalidates its cached results."""
        own = (part for part in type(self).__mro__ if issubclass(part, Task))
        files = [Path(inspect.getfile(part)) for part in own if not part.__module__.startswith("lobule.")]
        return [digest(digest_files([file])) for file in files]

    def class_map(self, labels: Iterable[str], classes: Any) -> ClassMap:
        """The classes, from the cohort's labels and the `classes` setting."""
        return ClassMap.build(classes, sorted(labels))

    @abstractmethod
    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        """Compare one image's prediction with its truth, as arrays that add up over a patient's images."""

    @abstractmethod
    def scorer(self, class_map: ClassMap) -> Scorer:
        """What turns tallies into metrics."""

    def scoring_sentence(self, settings: Settings) -> str:
        """What the report's methods must say of how predictions were matched, if anything."""
        return ""


class PixelTask(Task):
    """A task whose network learns from patches of images, cut from tiles at the plan's scale.

    Attributes:
        needs_microns: Whether it measures lengths, so that every image needs a pixel size.
        share_power: Each class's score is weighted by its share of the training labels to this power.
        scores_areas: Whether its tallies are areas, so that runs in pixels and in microns can't be compared.
        matches_points: Whether its tallies depend on `match_um`.
        tunes_on_slides: Whether `best_thresholds` is asked after training.
    """

    needs_microns = False
    share_power = 0.0
    scores_areas = False
    matches_points = False
    tunes_on_slides = False

    # Planning

    def sizes(self, images: TrainingImages) -> Sizes:
        """Each class's typical object, and the pixel size that suits them."""
        return Sizes.of_objects(images.outline_diameters() or dict.fromkeys(images.classes, NUCLEUS_UM))

    def default_patch(self, diameters: dict[str, float]) -> int:
        """The side of a patch, given each class's typical object in the network's pixels."""
        patch = PATCH_MULTIPLE * round(OBJECTS_PER_PATCH * max(diameters.values()) / PATCH_MULTIPLE)
        return min(max(patch, SMALLEST_PATCH), LARGEST_PATCH)

    def plan_options(self, settings: Settings, class_map: ClassMap, scale: Scale) -> dict[str, Any]:
        """Values to keep in `plan.options`, beside the task's own options, for its targets or its decoding."""
        return {}

    # Data

    @abstractmethod
    def labels(self, case: Case, plan: Plan) -> Labels:
        """One image's labels, from which the tiles' targets are drawn."""

    def tile_recipe(self, plan: Plan) -> list[Any]:
        """What the stored targets depend on, besides the task's name, the classes and the scale."""
        if self.source_digests or plan.options:
            return [plan.labels, plan.patch, plan.options, *self.source_digests]
        return []

    def placing(self, plan: Plan) -> Placing | None:
        """Where a patch lies about the pixel that labels it; None if all its pixels have targets."""
        return None

    def covered_pixels(self, plan: Plan, tiles: PatientTiles) -> int:
        """How much of a patient there is to learn from, which decides the default number of steps."""
        return int(tiles.class_pixels.sum())

    def class_amounts(
        self, plan: Plan, inventory: Inventory, entries: Sequence[Entry], tiles: Sequence[PatientTiles]
    ) -> np.ndarray | None:
        """How much of each class these training images and tiles hold, if a model should record their shares."""
        return None

    # Training

    @abstractmethod
    def outputs(self, plan: Plan) -> int:
        """The number of the network's output channels."""

    @abstractmethod
    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        """A module that is called with a list of logits, the main one first; the targets; and the epoch, from 1."""

    @abstractmethod
    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        """Values from 0 to 1, starting with a channel per foreground class."""

    def thresholds(self, chosen: float | None) -> Thresholds:
        """The preset thresholds, or those that the user's `threshold` stands for."""
        return {}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        """A new monitor for one validation. With `fixed` thresholds it chooses only the checkpoint."""
        from lobule.tasks.training import BrierMonitor

        return BrierMonitor(len(plan.class_map.names), fixed or self.thresholds(None))

    def best_thresholds(self, tallies: Tallies) -> Thresholds:
        """Thresholds that patches can't settle, chosen from the validation patients' whole slides."""
        raise NotImplementedError

    def columns(self, thresholds: Thresholds) -> dict[str, object]:
        """Columns that the predictions' manifest needs for them to be scored."""
        return {}

    # Reporting

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        """An RGB picture for the report, best one that shows agreement and errors."""
        return truth.slide.thumbnail(PICTURE_SIDE, truth.extent)[0]

    def judged_shapes(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Judged:
        """For the viewer, the geometries with each verdict, if the task is scored shape by shape."""
        return {}

    def judged_pixels(self, truth: Case, prediction: Case, class_map: ClassMap, window: Window) -> Judged:
        """For the viewer, a mask of the window for each verdict, if the task is scored pixel by pixel."""
        return {}

    def mistake(self, truth: Entry, predicted_label: str, class_map: ClassMap) -> str:
        """Words for a picture's caption if the image as a whole was predicted wrongly."""
        return ""

    def loss_terms(self, plan: Plan, settings: LossSettings) -> dict[str, float]:
        """The optional terms of the loss in words, with their weights."""
        return {}

    def threshold_sentence(self, threshold: float) -> str:
        """What the report's methods say of the user's `threshold`."""
        return f"The threshold was fixed at {threshold:g}."


class ShapeTask(PixelTask):
    """A task whose scores make a map of the slide, and whose predictions are the shapes in that map."""

    @abstractmethod
    def decoder(self, plan: Plan, thresholds: Thresholds, grid: Window) -> Decoder:
        """A new decoder for one slide, whose map covers `grid`."""

    def finds_tissue(self, plan: Plan) -> bool:
        """Whether it outlines the tissue, to which the later stages of a chain then keep."""
        return False


class RegionTask(ShapeTask):
    """A task whose map has a class at every pixel, so that it can also be written as a label image."""

    @abstractmethod
    def label_map(self, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> np.ndarray:
        """The class indices (height, width) for scores (height, width, channel). 0 is background."""


class PatchTask(PixelTask):
    """A task whose network scores a patch as a whole. A patch's targets are those of one pixel.

    Attributes:
        usual_mpp: The default scale; cells and tiles of tissue are classified at 20x.
        usual_patch: The default side of a patch.
    """

    usual_mpp = 0.5
    usual_patch = 64
    conjunction = "or"

    def sizes(self, images: TrainingImages) -> Sizes:
        return Sizes({}, self.usual_mpp)

    def default_patch(self, diameters: dict[str, float]) -> int:
        return self.usual_patch

    def placing(self, plan: Plan) -> Placing:
        return Placing(0)

    def outputs(self, plan: Plan) -> int:
        return len(plan.class_map.names)

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        return logits.softmax(1)


class ImageTask(PatchTask):
    """A task that labels whole images. Its predictions are cells of a manifest."""

    def sizes(self, images: TrainingImages) -> Sizes:
        side = median(max(facts.extent[2:]) for facts in images.facts)
        shrinking = min(2.0 ** math.ceil(math.log2(side / IMAGE_PIXELS)), MOST_SHRINKING)
        return Sizes(dict.fromkeys(images.classes, side * images.mpp), images.mpp * shrinking)

    def default_patch(self, diameters: dict[str, float]) -> int:
        return min(PATCH_MULTIPLE * max(2, math.ceil(max(diameters.values()) / PATCH_MULTIPLE)), IMAGE_PIXELS)

    def placing(self, plan: Plan) -> Placing:
        return Placing(plan.patch // 4)

    def class_amounts(
        self, plan: Plan, inventory: Inventory, entries: Sequence[Entry], tiles: Sequence[PatientTiles]
    ) -> np.ndarray | None:
        each = [inventory.classes(entry, plan.class_map, self.label_kind) for entry in entries]
        return np.array([sum(name in classes for classes in each) for name in plan.class_map.names])

    @abstractmethod
    def with_prediction(self, entry: Entry, scores: np.ndarray, plan: Plan, thresholds: Thresholds) -> Entry:
        """The image's row with its predicted `label`, and any further columns, from its patches' mean scores."""

    def mistake(self, truth: Entry, predicted_label: str, class_map: ClassMap) -> str:
        true = class_name(class_map, truth.label or "")
        return f"is {true}, and was called {predicted_label}" if true and true != predicted_label else ""


class ObjectTask(PatchTask):
    """A task that classifies shapes that are given, by people or by another model."""

    @abstractmethod
    def centres(self, geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
        """Level-0 centres of the patches that show each shape: (shape, patch, 2)."""

    @abstractmethod
    def classified(self, shapes: pd.DataFrame, scores: np.ndarray, plan: Plan, chained: bool) -> pd.DataFrame:
        """The shapes with their predictions.

        Args:
            scores: (shape, patch, channel).
            chained: Whether the shapes come from another model.
        """


def channel_softmax(logits: "Tensor") -> "Tensor":
    """Softmax over axis 1, spelt out: ONNX Runtime's own takes ten times as long over the few channels of a map."""
    powers = (logits - logits.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)
