"""`lobule analyse`."""

import pkgutil
from importlib import import_module
from pathlib import Path

from lobule import analyses
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings import AnalyseSettings
from lobule.study import study_root
from lobule.training.run_folder import refuse_run_folder


def run(settings: AnalyseSettings) -> Path:
    names = [module.name for module in pkgutil.iter_modules(analyses.__path__)]
    if settings.analysis not in names:
        raise UserError(f"There is no analysis '{settings.analysis}'. Choose from: {listed(names)}.")
    out = Path(settings.out or study_root() / "analyses" / f"{settings.analysis}-{Path(settings.table).stem}")
    refuse_run_folder(out)
    import_module(f"{analyses.__name__}.{settings.analysis}").run(settings, out)
    say(f"Results  {out} (open report.html)")
    return out
