"""From shapes and tables to per-patient findings.

An analysis is a subpackage. Its `__init__` has `SETTINGS`, `EXAMPLE` and `HELP`, and imports nothing slow,
since the command line reads it. Its `run` module has `run(settings) -> Findings`.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

from lobule.errors import UserError, listed

LIBRARIES = ("statistics",)


def analysis_names() -> list[str]:
    return [
        found.name for found in pkgutil.iter_modules(__path__) if found.ispkg and found.name not in LIBRARIES
    ]


def load_analysis(name: str) -> ModuleType:
    if name not in analysis_names():
        raise UserError(f"There is no analysis '{name}'. Choose from: {listed(analysis_names())}.")
    return import_module(f"{__name__}.{name}")
