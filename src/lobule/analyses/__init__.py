"""From shapes and tables to per-patient findings.

An analysis has `run(settings) -> Findings`, and a docstring whose first line says what it does. It may also have:

- `SETTINGS`, a dataclass that extends `AnalyseSettings`. The default is `SlideAnalysisSettings`.
- `EXAMPLE` and `HELP`, for `lobule analyse analysis=NAME --help`.

A study's own analysis is one module, `extensions/analyses/NAME.py`. Each of Lobule's is a subpackage of this one,
with `run` in its module `run`, so that the command line can read the rest without importing anything slow.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lobule.errors import UserError, listed
from lobule.settings import AnalyseSettings, SlideAnalysisSettings
from lobule.study import extension_files, import_extension

if TYPE_CHECKING:
    from lobule.analyses.findings import Findings

# Subpackages that the analyses share.
LIBRARIES = ("statistics",)


@dataclass(frozen=True)
class Analysis:
    """An analysis as the command line sees it, with defaults for the names that its module leaves out."""

    summary: str
    run: Callable[[Any], "Findings"]
    SETTINGS: type
    EXAMPLE: str
    HELP: dict[str, str]


def analysis_names() -> list[str]:
    """Lobule's own analyses, and then the study's."""
    return [*_shipped_names(), *extension_files("analyses")]


def load_analysis(name: str) -> Analysis:
    """The analysis that `analysis=NAME` stands for."""
    if file := extension_files("analyses").get(name):
        if name in _shipped_names():
            raise UserError(f"{file} has the name of one of Lobule's own analyses. Rename the file.")
        module = import_extension(file, needs=("run",))
        run = module.run
    elif name in _shipped_names():
        module = import_module(f"{__name__}.{name}")

        def run(settings: Any) -> "Findings":
            from threadpoolctl import threadpool_limits

            shipped = import_module(f"{__name__}.{name}.run")
            # A sum's last digits depend on how many threads share it.
            with threadpool_limits(1):
                return shipped.run(settings)

    else:
        raise UserError(
            f"There is no analysis '{name}'. Choose from: {listed(analysis_names())}. "
            f"One of your own goes in the study's extensions/analyses/{name}.py."
        )
    schema = getattr(module, "SETTINGS", SlideAnalysisSettings)
    if not (isinstance(schema, type) and issubclass(schema, AnalyseSettings)):
        raise UserError(f"{module.__file__}: SETTINGS must be a dataclass that extends AnalyseSettings.")
    summary = (module.__doc__ or "").strip().partition("\n")[0] or name
    return Analysis(summary, run, schema, getattr(module, "EXAMPLE", ""), getattr(module, "HELP", {}))


def _shipped_names() -> list[str]:
    return [
        found.name for found in pkgutil.iter_modules(__path__) if found.ispkg and found.name not in LIBRARIES
    ]
