"""`lobule analyse`."""

import pkgutil
from importlib import import_module
from pathlib import Path

from lobule import analyses
from lobule.commands.output_folder import claim_output
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings import AnalyseSettings
from lobule.study import study_root


def run(settings: AnalyseSettings) -> Path:
    names = [module.name for module in pkgutil.iter_modules(analyses.__path__)]
    if settings.analysis not in names:
        raise UserError(f"There is no analysis '{settings.analysis}'. Choose from: {listed(names)}.")
    analysis = import_module(f"{analyses.__name__}.{settings.analysis}")
    out = Path(settings.out or study_root() / "analyses" / f"{settings.analysis}-{Path(settings.table).stem}")
    claim_output(out, "analyse", "metrics.json", "report.html", *analysis.TABLES)
    analysis.run(settings, out)
    say(f"Results  {out} (open report.html)")
    return out
