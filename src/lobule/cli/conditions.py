"""The conditions under which a setting takes effect, and the notation in which `lobule.cli.uses` lists them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lobule.errors import UserError
from lobule.study import study_root
from lobule.tasks import task_names, task_specs
from lobule.tasks.spec import TaskSpec


@dataclass(frozen=True)
class Condition:
    """A test of a command's settings, and what to tell the user who gave a setting in vain.

    Attributes:
        explanation: That text, or a function that works it out.
        reads_cohort: Such a test is slow, and is left out when settings are only to be shown.
    """

    holds: Callable[[Any], object]
    explanation: str | Callable[[], str]
    reads_cohort: bool = False

    @property
    def reason(self) -> str:
        return self.explanation if isinstance(self.explanation, str) else self.explanation()


Uses = Mapping[str, tuple[Condition, ...]]


def uses(names: str, *conditions: Condition) -> dict[str, tuple[Condition, ...]]:
    """Declare that a command reads the settings in `names` (separated by spaces) when all the conditions hold."""
    return dict.fromkeys(names.split(), conditions)


def needs(*keys: str) -> Condition:
    """The condition that one of these other settings is given too."""
    wording = " or ".join(f"`{key}`" for key in keys)
    return Condition(lambda settings: any(getattr(settings, key) for key in keys), f"it goes with {wording}")


def never(reason: str) -> Condition:
    """A condition that never holds, for a setting that a command has but doesn't read."""
    return Condition(lambda _: False, reason)


# Conditions that the task settles, by its `TaskSpec`.

SpecsOf = Callable[[Any], tuple[TaskSpec, ...]]


def trained_specs(settings: Any) -> tuple[TaskSpec, ...]:
    """What the task of the model to be trained reads, for each kind of label."""
    return task_specs(settings.model.task)


def of_tasks(names: str, *conditions: Condition, specs_of: SpecsOf = trained_specs) -> Uses:
    """Like `uses`, for settings that are read only if the task lists them in its `TaskSpec`."""
    return {name: (*_task_reads(name, specs_of), *conditions) for name in names.split()}


def _task_reads(name: str, specs_of: SpecsOf) -> tuple[Condition, ...]:
    """The task lists this setting, and does so for the kind of label that the user and the cohort give it."""

    def kinds(specs: tuple[TaskSpec, ...]) -> list[str | None]:
        return [spec.label_kind for spec in specs if name in spec.settings]

    def on_every_kind(settings: Any) -> bool:
        return len(kinds(specs_of(settings))) == len(specs_of(settings))

    def which_tasks() -> str:
        *others, last = [task for task in task_names() if kinds(task_specs(task))]
        return (
            f"only the {', '.join(others)} and {last} tasks use it"
            if others
            else f"only the {last} task uses it"
        )

    def which_labels() -> str:
        return " or ".join(
            dict.fromkeys(f"labels={kind}" for task in task_names() for kind in kinds(task_specs(task)))
        )

    return (
        Condition(lambda s: on_every_kind(s) or kinds(specs_of(s)), which_tasks),
        Condition(
            lambda s: on_every_kind(s) or s.labels in (None, *kinds(specs_of(s))),
            lambda: f"it goes with {which_labels()}",
        ),
        Condition(
            lambda s: on_every_kind(s) or learns_from(s, *kinds(specs_of(s))),
            lambda: f"it goes with {which_labels()}, which this cohort's labels are not",
            reads_cohort=True,
        ),
    )


def takes_labels(specs: tuple[TaskSpec, ...], labels: str | None) -> bool:
    """Whether a task can learn from the kind of label that `labels` names, or has several to choose from."""
    return labels in [spec.label_kind for spec in specs] or (labels is None and len(specs) > 1)


# Conditions that only the cohort can settle.
#
# Each passes a cohort that can't be read, since the command explains what is wrong with it. Their imports are slow,
# and are made only if the user gave one of the few settings that need them.


def own_folds_agree(settings: Any) -> bool:
    """Whether `folds` is the number of folds that there will be, or that a nested search draws within them."""
    if getattr(settings, "nested", False) or (settings.table and not settings.cohort):
        return True
    if not (settings.cohort or settings.splits) and settings.data.name == "demo":
        return True
    from lobule.cohort.manifest import scan_manifest
    from lobule.cohort.own_split import TEST, own_split
    from lobule.commands.inputs import chosen_manifest

    try:
        own = own_split(scan_manifest(chosen_manifest(settings))[0], settings.splits)
    except (UserError, OSError):
        return True
    return not own or len(set(own[0].values()) - {TEST}) == settings.folds


def mpp_applies(settings: Any) -> bool:
    """Whether any image states no pixel size, or the one that was given."""
    # Without `cohort`, the manifest is a run's, or one that an analysis chooses.
    if not (settings.cohort or (hasattr(settings, "data") and settings.data.manifest)):
        return True
    from lobule.cohort.manifest import scan_manifest
    from lobule.commands.inputs import chosen_manifest
    from lobule.data.tiling import TOLERANCE
    from lobule.slides import open_slide

    try:
        entries = scan_manifest(chosen_manifest(settings))[0].entries
        sizes = (entry.mpp or open_slide(entry.image).mpp for entry in entries)
        return not entries or any(
            not size or math.isclose(size, settings.mpp, rel_tol=TOLERANCE) for size in sizes
        )
    except (UserError, OSError):
        return True


def learns_from(settings: Any, *kinds: str | None) -> bool:
    """Whether the task takes one of these kinds of label from the cohort. It takes another if there are none."""
    from lobule.cohort.cases import ReadOptions
    from lobule.cohort.inventory import take_inventory
    from lobule.cohort.manifest import scan_manifest
    from lobule.commands.inputs import chosen_manifest
    from lobule.training.preparation import choose_task

    try:
        manifest = chosen_manifest(settings)
        # The command finds what is read here in the inventory's cache.
        inventory = take_inventory(scan_manifest(manifest)[0], ReadOptions.of(settings), study_root())
        _, task = choose_task(getattr(settings, "task", settings.model.task), inventory, settings)
    except (UserError, OSError):
        return True
    return task.label_kind in kinds or bool(inventory.unreadable) or not inventory.facts
