"""Per kind of label: targets, loss, decoding and tallies. A task is a subpackage that defines `TASK`.

One that can learn from several kinds of label also lists a task for each as `VARIANTS`.
"""

import pkgutil
from functools import cache
from importlib import import_module

from lobule.errors import UserError, listed
from lobule.tasks.base import Task


def load_task(name: str, label_kind: str | None = None) -> Task:
    variants = task_variants(name)
    return next((task for task in variants if task.label_kind == label_kind), variants[0])


@cache
def task_variants(name: str) -> tuple[Task, ...]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    if name not in names:
        raise UserError(f"There is no task '{name}'. Choose from: {listed(names)}.")
    module = import_module(f"{__name__}.{name}")
    return getattr(module, "VARIANTS", (module.TASK,))
