"""Tasks: what is learnt from a cohort. Each owns its settings, targets, loss, decoding and scorer.

`model.task` names a module: one in this package, or a file at the root of the user's study. The module lists its
`TASKS`, one for each kind of label that it can learn from. `lobule.tasks.base` has the classes to start from.

The command line checks settings before it imports NumPy. So each shipped task is a package whose `__init__` has
only the `SPECS` that this needs, and whose `TASKS` are in its `task` module.
"""

import pkgutil
import sys
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from lobule.errors import UserError, listed
from lobule.study import put_study_code_on_path
from lobule.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from lobule.tasks.base import PixelTask

_NOT_TASKS = ("arrays", "base", "candidates", "decoding", "labelling", "plan", "spec", "training")


def task_names() -> list[str]:
    """The names of the tasks in this package."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name not in _NOT_TASKS]


def task_specs(name: str) -> tuple[TaskSpec, ...]:
    """What a task reads, for each kind of label that it can learn from. For a shipped task this is quick."""
    return getattr(_task_module(name), "SPECS", None) or tuple(task.spec for task in task_variants(name))


@cache
def task_variants(name: str) -> "tuple[PixelTask, ...]":
    """A task for each kind of label that it can learn from, the preferred one first."""
    module = _task_module(name)
    if hasattr(module, "SPECS"):
        if not module.SPECS[0].reads_pixels:
            raise UserError(f"The task '{name}' works on no images. Choose another `model` or `task`.")
        module = import_module(f"{module.__name__}.task")
    return tuple(module.TASKS)


def load_task(name: str, label_kind: str | None = None) -> "PixelTask":
    """The task of this name, for this kind of label if it learns from that, or else for its preferred kind."""
    variants = task_variants(name)
    return next((task for task in variants if task.label_kind == label_kind), variants[0])


@cache
def _task_module(name: str) -> ModuleType:
    if name in task_names():
        return import_module(f"{__name__}.{name}")
    put_study_code_on_path()
    invalidate_caches()
    if not name.isidentifier() or name in sys.stdlib_module_names or not find_spec(name):
        raise UserError(
            f"There is no task '{name}'. Choose from: {listed(task_names())}. "
            f"A task of your own is a file {name}.py in the study's extensions/, or on PYTHONPATH."
        )
    module = import_module(name)
    if not getattr(module, "TASKS", None):
        raise UserError(
            f"{module.__file__} is named as a task, but lists none. End it with TASKS = [YourTask()]."
        )
    return module
