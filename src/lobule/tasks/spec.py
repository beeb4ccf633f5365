"""What a task declares about its inputs and settings. The command line reads this, so it imports nothing slow."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lobule.errors import UserError, listed
from lobule.settings import PATCH_MULTIPLE

# A network that scores a patch as a whole needs no lattice of windows, so it can take smaller patches.
CLASSIFIER_PATCH_SIDES = range(32, 1025, 16)


@dataclass(frozen=True)
class TaskSpec:
    """The inputs and settings of a task, on one kind of label.

    Attributes:
        label_kind: "areas" or "points" in annotation files, or "images" for the manifest's `label` column.
            None if the labels come from a table.
        settings: Those of Lobule's task-specific settings that it reads, such as `threshold` or `loss.dice`.
            The command line refuses the others.
        options: A dataclass of the task's own settings, which users give under `task_options`. Their values reach
            the task in `plan.options`, and are saved with its models.
        has_network: Whether it trains a network, and so reads `steps`, `lr` and the like.
        reads_pixels: Whether it learns from patches of images, and so reads `scale`, `augment` and the like.
        averages: Whether its scores can be averaged over flips and folds.
        patch_sides: The values that `patch` may take.
    """

    label_kind: str | None
    settings: tuple[str, ...] = ()
    options: type | None = None
    has_network: bool = True
    reads_pixels: bool = True
    averages: bool = True
    patch_sides: range = range(64, 4097, PATCH_MULTIPLE)

    def read_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the task's own settings: those given, checked against their types, or else the defaults."""
        # A sweep or an experiment may carry another task's. The command line refuses those that no run reads.
        if not self.options:
            return {}
        known = [option.name for option in fields(self.options)]
        if unknown := [name for name in given if name not in known]:
            raise UserError(
                f"task_options.{unknown[0]}: the task has no such option. It has {listed(known)}."
            )
        try:
            return vars(OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(self.options), given)))
        except OmegaConfBaseException as error:
            raise UserError(f"task_options.{error.full_key}: {str(error).splitlines()[0]}.") from error
