"""Per kind of label: targets, loss, decoding and tallies. A task is a subpackage that defines `TASK`."""

import pkgutil
from importlib import import_module

from lobule.errors import UserError, listed
from lobule.tasks.base import Task


def load_task(name: str) -> Task:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    if name not in names:
        raise UserError(f"There is no task '{name}'. Choose from: {listed(names)}.")
    return import_module(f"{__name__}.{name}").TASK
