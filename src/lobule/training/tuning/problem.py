"""What a search asks of a kind of model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from lobule.cohort.inventory import Inventory
from lobule.cohort.splits import Fold, Split
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.settings import Launcher, Settings
from lobule.tracking import TrackedRun, Tracker
from lobule.training.run_folder import RunFolder
from lobule.training.tuning.space import Space

Watcher = Callable[[int, Callable[[], float]], None]
"""Given the step that a fold has reached and a way to score it, where more is better. It may raise to stop it."""


@dataclass(frozen=True)
class NestedRun:
    settings: Settings
    winners: Mapping[Fold, Settings]
    record: dict[str, Any]
    folder: RunFolder
    tracker: Tracker
    parent: TrackedRun


class Problem(Protocol):
    settings: Settings
    inventory: Inventory
    split: Split
    folds: list[Fold]
    """Those that `train` would score."""
    labelled: set[str]
    classes: Sequence[str]
    headline: tuple[str, ...]
    record: dict[str, Any]
    """That of the defaults' run."""
    results: tuple[str, ...]
    """The files and folders that sum up a run."""

    @property
    def scorer(self) -> Scorer: ...

    def check(self, settings: Settings) -> None:
        """Refuse a model that can't be built."""

    def count_classes(self, patients: tuple[str, ...]) -> int:
        """How many of the classes these patients have between them."""

    def launcher(self, trials: int, space: Space) -> Launcher:
        """With all that its jobs need at hand."""

    def steps(self, settings: Settings, folds: Sequence[Fold]) -> int:
        """Of each fold."""

    def tally(
        self, settings: Settings, folds: Sequence[Fold], fold: Fold, scratch: Path, watch: Watcher | None
    ) -> Tallies:
        """Train as `train` would for one of `folds`, and score the patients held out. No model is kept."""

    def complete(self, run: NestedRun) -> dict[str, Estimate]:
        """Train and score each fold with its own settings, and write the run's results."""
